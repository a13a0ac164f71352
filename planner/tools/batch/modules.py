"""A model's layers, from the modules that transformers builds for it."""

import importlib.util
import json
import os
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeAlias

from tileproof.constraints.errors import InputError
from tileproof.planner.tools.batch.layers import Heads, Layers, Weight, listed, split, split_kv_heads

Module: TypeAlias = Mapping[str, Any]

_SECONDS = 300
# Some models would otherwise fetch kernels or parts from the Hub while they are built.
_OFFLINE = {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0", "TRANSFORMERS_VERBOSITY": "error"}
_USUAL_PARENTS = re.compile(
    r"model|transformer|decoder|encoder|layers?|blocks|h|\d+|(self_)?att(n|ention)|self|mlps?|ffn|feed_forward|mixer|block_sparse_moe"
)
_FUSED = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj"),
    **dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj"),
}
_RENAMED = {"kv_a_proj_with_mqa": "kv_a_proj", "shared_experts": "shared_expert"}
_BY_COLUMNS = re.compile(r"(q|q_b|kv_b|o_a|gate|up|gate_up)_proj|in_proj\w*|fc1|w1|w3|c_fc|dense_h_to_4h")
_BY_ROWS = re.compile(r"(o|o_b|out|down|c)_proj|fc2|w2|dense_4h_to_h")
_FUSED_QKV = re.compile(r"qkv_proj|Wqkv|query_key_value|c_attn")
_REPLICATED = re.compile(r"router|(.*\.)?(indexer|compressor)\..*|(q_a|kv_a|kv)_proj|shared_expert_gate")


def has_transformers() -> bool:
    return all(importlib.util.find_spec(name) for name in ("transformers", "torch"))


@lru_cache(maxsize=8)
def build(config: str) -> Mapping[str, Any]:
    """The inventory for a config's JSON. Raises `InputError` with transformers' reason if it builds none."""
    command = [sys.executable, "-P", str(Path(__file__).with_name("inventory.py"))]
    environment = {**os.environ, **_OFFLINE, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    try:
        done = subprocess.run(
            command,
            input=config,
            capture_output=True,
            text=True,
            env=environment,
            timeout=_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise InputError(f"it took more than {_SECONDS} s") from None
    if done.returncode:
        raise InputError(done.stderr.strip().rpartition("\n")[2][:200])
    found: Mapping[str, Any] = json.loads(done.stdout)
    return found


def read_modules(built: Mapping[str, Any], ways: int, chosen: int) -> Layers:
    """`chosen` is the number of experts for a token, where no module states it, or 0."""
    modules, settings = built["modules"], built["settings"]
    children: dict[str, list[Module]] = {}
    for module in modules:
        children.setdefault(module["path"].rpartition(".")[0], []).append(module)
    shapes = {module["path"]: heads for module in modules if (heads := _heads(module, children, settings))}
    windowed = sum(bool(heads.window) for heads in shapes.values())
    if windowed != settings.get(
        "windowed_layers", windowed
    ):  # some modules state a window that they do not use
        shapes = {path: heads._replace(window=0) for path, heads in shapes.items()}
    attention = Counter(
        item._replace(
            heads=split(item.heads, "attention heads", ways), kv_heads=split_kv_heads(item.kv_heads, ways)
        )
        for item in shapes.values()
    )
    weights: Counter[Weight] = Counter()
    left_out: dict[str, None] = {}
    unsplit: dict[str, None] = {}
    for parent, family in children.items():
        rows: dict[str, Weight] = {}
        leaves = {module["path"].rpartition(".")[2] for module in family}
        for module in family:
            found = list(_weights(module, settings.get("hidden_size")))
            if not module["is_table"] and len(found) < sum("bias" not in name for name in module["weights"]):
                left_out[_name(module["path"])] = None
            for weight in found:
                share = _share(weight, shapes.get(parent), ways)
                if share is None:
                    unsplit[weight.name] = None
                name = _fused(weight.name, leaves)
                weight = (share or weight)._replace(name=name)
                rows[name] = (
                    weight._replace(n=weight.n + rows[name].n)
                    if name in rows and name != "router"
                    else weight
                )
        weights.update(rows.values())
    mixers = {
        module["class"]: None
        for module in modules
        if re.search(r"Attention$|Mixer$|DeltaNet$|Indexer$|Compressor$|Conv$|MLA$", module["class"])
        and not any(path == module["path"] or path.startswith(f"{module['path']}.") for path in shapes)
    }
    notes = [f"the shapes are those of the modules that transformers {built['version']} builds"]
    remarks = {
        "only the projections of these layers are planned": mixers,
        "these weights are left out": left_out,
        "these weights are planned whole, as it is not known how they are split": unsplit if ways > 1 else {},
    }
    notes += [f"{remark}: {listed(list(names))}" for remark, names in remarks.items() if names]
    rows_by_layer = tuple(_by_layer(weights, modules))
    chosen = next((module["sizes"]["top_k"] for module in modules if "top_k" in module["sizes"]), chosen)
    experts = {weight.experts for weight in rows_by_layer} - {0}
    if experts and not (
        chosen and {weight.n for weight in rows_by_layer if weight.name == "router"} <= experts
    ):
        notes.append(
            f"the routing was not understood, so each token is taken to reach {chosen or 1} of the experts"
        )
    if not attention:
        notes.append("no attention was found")
    elif not mixers and len(shapes) != (stated := settings.get("num_hidden_layers", len(shapes))):
        notes.append(f"each module is counted once, which gives {len(shapes)} attentions in {stated} layers")
    return Layers(
        tuple(heads._replace(times=times) for heads, times in attention.items()),
        rows_by_layer,
        chosen or 1,
        tuple(notes),
    )


def _heads(module: Module, children: Mapping[str, list[Module]], settings: Mapping[str, Any]) -> Heads | None:
    """The module's attention, if it is softmax attention that states its heads."""
    sizes = module["sizes"]
    names = ("qk_head_dim", "head_dim", "head_size", "attention_head_size")
    dim = next((sizes[name] for name in names if name in sizes), None)
    is_softmax = re.search(r"(?<!Linear)(?<!Lightning)(?<!Delta)Attention$|MLA$", module["class"])
    if dim is None or not (is_softmax or "kv_lora_rank" in sizes):
        return None
    dim_v = sizes.get("v_head_dim", dim)
    own = {
        child["path"].rpartition(".")[2]: child["weights"].get("weight")
        for child in children.get(module["path"], ())
    }
    heads = own["o_proj"][1] // dim_v if own.get("o_proj") else sizes.get("num_heads") or sizes.get("n_heads")
    if not (heads := heads or settings.get("num_attention_heads")):
        return None
    fused = next((shape[0] for name, shape in own.items() if shape and _FUSED_QKV.fullmatch(name)), 0)
    if "num_key_value_groups" in sizes:
        kv_heads = heads // sizes["num_key_value_groups"]
    else:
        kv_heads = own["k_proj"][0] // dim if own.get("k_proj") else (fused // dim - heads) // 2
    rank = sizes.get("kv_lora_rank", 0)
    rope_dim = sizes.get("qk_rope_head_dim", 0) if rank else 0
    causal = bool(sizes.get("is_causal", settings["is_decoder"]))
    kv_heads, window = kv_heads if kv_heads > 0 else heads, max(sizes.get("sliding_window", 0), 0)
    return Heads(heads, kv_heads, dim, dim_v, causal, 1, rank, rope_dim, window)


def _name(path: str) -> str:
    parts = [_RENAMED.get(part, part) for part in path.split(".") if not _USUAL_PARENTS.fullmatch(part)]
    return "router" if parts[:1] in (["gate"], ["router"]) else ".".join(parts) or path


def _weights(module: Module, hidden: int | None) -> Iterator[Weight]:
    name = _name(module["path"])
    for part, shape in module["weights"].items():
        if module["is_table"] or "bias" in part or 0 in shape:
            continue
        if len(shape) == 2 and part == "weight" and (module["is_linear"] or name == "router"):
            yield Weight(name, shape[0], shape[1], 1)
        elif len(shape) == 2 and module["class"] == "Conv1D":
            yield Weight(name, shape[1], shape[0], 1, layout="kn")
        elif len(shape) == 3 and "expert" in name:
            # Most store (experts, out, in), and some the transpose.
            experts, n, k = shape
            is_transposed = (k == hidden != n) if _BY_ROWS.fullmatch(part) else (n == hidden != k)
            part = f"{name}.{part}".removesuffix(".weight")
            yield Weight(part, *((k, n) if is_transposed else (n, k)), 1, experts)


def _share(weight: Weight, heads: Heads | None, ways: int) -> Weight | None:
    """One GPU's part, as Megatron splits it. None where the name does not tell."""
    leaf = weight.name.rpartition(".")[2]
    if _REPLICATED.fullmatch(weight.name):
        return weight
    if leaf == "lm_head":
        return weight._replace(n=-(-weight.n // ways))
    if heads and leaf in ("k_proj", "v_proj"):
        return weight._replace(n=weight.n // heads.kv_heads * split_kv_heads(heads.kv_heads, ways))
    if _BY_ROWS.fullmatch(leaf):
        return weight._replace(k=split(weight.k, f"inputs of {leaf}", ways))
    if _BY_COLUMNS.fullmatch(leaf) or (heads and _FUSED_QKV.fullmatch(leaf) and heads.kv_heads % ways == 0):
        return weight._replace(n=split(weight.n, f"outputs of {leaf}", ways))
    return None


def _fused(name: str, siblings: set[str]) -> str:
    """Servers fuse q, k and v, and gate and up, where a layer has more than one of them."""
    parent, dot, leaf = name.rpartition(".")
    together = [other for other in siblings if leaf in _FUSED and _FUSED.get(other) == _FUSED[leaf]]
    return f"{parent}{dot}{_FUSED[leaf]}" if len(together) > 1 else name


def _by_layer(weights: Counter[Weight], modules: list[Module]) -> Iterator[Weight]:
    """Experts that are modules of their own were counted one by one."""
    numbers = (re.search(r"\bexperts\.(\d+)$", module["path"]) for module in modules)
    experts = 1 + max((int(number[1]) for number in numbers if number), default=-1)
    for weight, times in weights.items():
        if experts and weight.name.startswith("experts.") and not weight.experts:
            yield weight._replace(times=times // experts, experts=experts)
        else:
            yield weight._replace(times=times)
