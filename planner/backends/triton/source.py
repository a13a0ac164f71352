"""The Python source of a schedule's Triton kernel."""

import hashlib
import linecache
import math
from collections.abc import Callable, Mapping
from functools import lru_cache
from importlib import resources
from string import Template
from types import ModuleType
from typing import Any

from tileproof.constraints.expr import Scalar
from tileproof.planner.backends.base import registered
from tileproof.planner.backends.triton.dialect import launch_keywords, padded_dims, promotes, type_name
from tileproof.planner.operations import Attention, Matmul, Operation
from tileproof.targets.dtypes import bits
from tileproof.targets.target import Target

_ACTIVATIONS = {
    "relu": "tl.maximum(acc, 0, propagate_nan=tl.PropagateNan.ALL)",
    "gelu": "0.5 * acc * (1 + tl.erf(acc * 0.7071067811865476))",
    "silu": "acc * tl.sigmoid(acc)",
}


def kernel_source(op: Operation, target: Target, schedule: Mapping[str, Scalar]) -> str:
    """A module with the jitted kernel, its `CONFIG`, and a launcher named after the operation."""
    template = resources.files(__package__).joinpath("templates", f"{op.kind}.py.in").read_text("utf-8")
    return Template(template).substitute(
        registered(_PARTS, op, "triton")(op, target),
        title=f"{op} on {target.arch}, planned by tileproof.",
        config=repr(launch_keywords(schedule)).replace("'", '"'),
        index=f"tl.int{schedule['index_bits']}",
    )


def _matmul_parts(op: Matmul, target: Target) -> dict[str, object]:
    acc = f"tl.{type_name(op.acc_dtype, target)}"
    options = f"out_dtype={acc}"
    if bits(op.dtype) == 32:
        rounds = op.dtype == "tf32" and (target.vendor == "nvidia" or target.arch == "gfx942")
        options = f'input_precision="{"tf32" if rounds else "ieee"}"'
    if promotes(op, target):
        options += ", max_num_imprecise_acc=min(BLOCK_K, 128)"
    lines = []
    if op.acc_dtype != "f32" and op.out_dtype != "i32":
        lines.append("acc = acc.to(tl.float32)")
    if op.bias:
        lines.append("acc += tl.load(bias_ptr + cols, mask=cols < N)[None, :]")
    if op.activation:
        lines.append(f"acc = {_ACTIVATIONS[op.activation]}")
    return {"acc": acc, "dot_options": options, "epilogue": "".join(f"\n    {line}" for line in lines)}


def _attention_parts(op: Attention, target: Target) -> dict[str, object]:
    # Weights are at most 1, so an 8-bit float would flush most of a long row's to zero unless lifted.
    lift = " * 128" if bits(op.dtype) == 8 else ""
    return {
        "heads": op.heads,
        "heads_per_kv": op.heads // op.kv_heads,
        "head_dim": op.head_dim,
        "head_dim_v": op.head_dim_v,
        "padded_dim": padded_dims(op)[0],
        "padded_dim_v": padded_dims(op)[1],
        "causal": op.causal,
        "scale_log2": op.scale * math.log2(math.e),
        "weights": f"(weights{lift})" if lift else "weights",
        "mass": f"mass{lift}",
    }


_PARTS: dict[type[Operation], Callable[[Any, Target], dict[str, object]]] = {
    Matmul: _matmul_parts,
    Attention: _attention_parts,
}


@lru_cache(maxsize=128)
def load_module(source: str) -> ModuleType:
    """Runs generated source. `triton.jit` reads a function's text back, which `linecache` then supplies."""
    name = f"tileproof_triton_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    module = ModuleType(name)
    module.__file__ = f"{name}.py"
    linecache.cache[module.__file__] = (len(source), None, source.splitlines(keepends=True), module.__file__)
    exec(compile(source, module.__file__, "exec"), module.__dict__)
    return module
