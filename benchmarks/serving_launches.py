"""What vLLM and SGLang would compile for a config file's entry, by calling the launchers in their own wheels.

The launchers and kernels are cut out of the wheels as the script runs. They get tensors with no data, and
stand-ins for the little that they ask of the machine. It follows vLLM 0.35 and SGLang 1.0.1.
"""

import ast
import collections
import json
import linecache
import re
import zipfile
from functools import cache
from types import SimpleNamespace as Stub
from unittest import mock

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from tileproof.planner.backends.triton.compiler import specialise

SOURCES = {
    ("vllm", "experts"): "vllm/model_executor/layers/fused_moe/fused_moe.py",
    ("vllm", "fp8"): "vllm/model_executor/layers/quantization/utils/fp8_utils.py",
    ("sglang", "experts"): "sglang/kernels/ops/moe/fused_moe_triton_kernels.py",
    ("sglang", "fp8"): "sglang/kernels/ops/gemm/fp8_kernel.py",
    ("sglang", "int8"): "sglang/kernels/ops/gemm/int8_kernel.py",
}
HIDDEN, TOKENS, CHOSEN = 4096, 512, 2


class OnGpu(torch.Tensor):
    device = torch.device("cuda")


def empty(dtype, *shape):
    return torch.empty(shape, dtype=dtype, device="meta")


def nothing(*_, **__):
    return False


@cache
def functions(wheel, source):
    """A file's functions, without the imports and the decorators that need the rest of its package."""
    tree = ast.parse(zipfile.ZipFile(wheel).read(source))
    kept = [node for node in tree.body if isinstance(node, ast.FunctionDef)]
    for node in kept:
        node.decorator_list = [item for item in node.decorator_list if "triton.jit" in ast.unparse(item)]
        node.args.defaults = [_if_standalone(value) for value in node.args.defaults]
        node.args.kw_defaults = [value and _if_standalone(value) for value in node.args.kw_defaults]
    text = "from __future__ import annotations\n" + "\n".join(map(ast.unparse, kept)) + "\n"
    linecache.cache[source] = (len(text), None, text.splitlines(keepends=True), source)
    names = {
        "__name__": "cut",
        "torch": torch,
        "triton": triton,
        "tl": tl,
        "TensorDescriptor": TensorDescriptor,
    }
    names |= dict.fromkeys(("ue8m0_to_fp32", "silu_approx_f32"), triton.jit(nothing_jitted))
    exec(compile(text, source, "exec"), names)
    return names


def _if_standalone(default):
    return ast.Constant(None) if isinstance(default, ast.Attribute) else default


def nothing_jitted(value):
    return value


def machine(target, entry):
    """Stand-ins for what the launchers import."""
    capability = int(target.arch[3:]) if target.vendor == "nvidia" else 0
    platform = Stub(
        is_cuda=lambda: capability > 0,
        is_rocm=nothing,
        is_device_capability_family=lambda family: capability // 10 == family // 10,
    )
    unused = "resolve_moe_use_td warn_if_moe_use_td_ineffective set_triton_allocator is_arch_support_pdl"
    unused += " is_batch_invariant_mode_enabled _set_triton_tma_allocator log_info_on_rank0"
    return dict.fromkeys(unused.split(), nothing) | {
        "current_platform": platform,
        "envs": Stub(VLLM_BATCH_INVARIANT=False),
        "enable_swap_ab": lambda m, n: capability == 90 and m < 64 <= n,
        "is_sm90_supported": lambda: capability == 90,
        "get_platform": lambda: Stub(is_sm90=capability == 90),
        "get_context": lambda: Stub(is_config_namespace_published=nothing),
        "_is_cuda": capability > 0,
        "_is_gfx1250": target.arch == "gfx1250",
        "_use_aiter": True,
        "_B_DESC_CACHE": collections.OrderedDict(),
        "_B_DESC_CACHE_MAX": 9,
        # Their loaders may change an entry, so they read it as a file.
        "os": Stub(path=Stub(**dict.fromkeys(("join", "dirname", "realpath", "exists"), lambda *_: "file"))),
        "open": mock.mock_open(read_data=json.dumps({"1": entry})),
        "json": json,
        "logger": mock.Mock(),
        "__file__": "file",
        **dict.fromkeys(("get_device_name", "get_device_name_as_file_name"), str),
    }


class Launched(Exception):
    pass


def request(wheels, project, name, target, entry):
    """The compilation that the project starts for the entry. Raises what its launcher or Triton raises."""
    settings = dict(re.findall(r"(\w+)=(\[.*?\]|[^,.]*)", name.removesuffix("_down.json")))
    dtype = settings.get("dtype", "")
    block = json.loads(settings["block_shape"]) if "block_shape" in settings else None
    source = "experts" if "E" in settings else dtype.partition("_")[0]
    names = functions(wheels[project], SOURCES[project, source])
    names |= machine(target, entry)
    fp8 = torch.float8_e4m3fnuz if target.has("fnuz_fp8") else torch.float8_e4m3fn
    narrow = {"fp8": fp8, "int8": torch.int8, "int4": torch.uint8}.get(
        dtype.partition("_")[0], torch.bfloat16
    )

    def capture(kernel, *args, grid, warmup, **keywords):
        raise Launched(specialise(kernel, target, args, keywords))

    with mock.patch.object(triton.JITFunction, "run", capture):
        try:
            if source == "experts":
                experts(
                    names, project, settings, dtype, narrow, block, name.endswith("_down.json"), dict(entry)
                )
            else:
                dense(names, project, settings, narrow, block, entry)
        except Launched as launched:
            return launched.args[0]
    raise AssertionError("nothing was launched")


def dense(names, project, settings, narrow, block, entry):
    n, k = int(settings["N"]), int(settings["K"])
    a, b = empty(narrow, TOKENS, k), empty(narrow, n, k)
    if block is None:
        sizes = {f"block_size_{axis.lower()}": entry[f"BLOCK_SIZE_{axis}"] for axis in "MNK"}
        options = {key: entry[key] for key in ("num_warps", "num_stages")}
        scales = empty(torch.float32, TOKENS, 1), empty(torch.float32, n, 1)
        names["triton_scaled_mm"](a, b.T, *scales, torch.bfloat16, use_heuristic=False, **sizes, **options)
    steps = triton.cdiv(k, block[1])
    scales = empty(torch.float32, TOKENS, steps), empty(torch.float32, triton.cdiv(n, block[0]), steps)
    launcher = "w8a8_block_int8_matmul" if narrow == torch.int8 else "w8a8_block_fp8_matmul_triton"
    names["w8a8_triton_block_scaled_mm" if project == "vllm" else launcher](
        a, b, *scales, block, torch.bfloat16
    )


def experts(names, project, settings, dtype, narrow, block, is_down, entry):
    count, inner = int(settings["E"]), int(settings["N"])
    n, k = (HIDDEN, inner) if is_down else (2 * inner, HIDDEN)
    is_packed, both_narrow = dtype == "int4_w4a16", dtype.endswith("a8")
    per_channel = "per_channel_quant" in settings or (narrow == torch.int8 and not block)
    rows = TOKENS * CHOSEN if is_down else TOKENS
    a = empty(narrow if both_narrow else torch.bfloat16, rows, k)
    b = empty(narrow, count, n, k // 2 if is_packed else k).as_subclass(OnGpu)
    a_scale = b_scale = None
    if is_packed:
        block, b_scale = [0, 32], empty(torch.bfloat16, count, n, k // 32)
    elif both_narrow and block:
        a_scale = empty(torch.float32, rows, triton.cdiv(k, block[1]))
        b_scale = empty(torch.float32, count, triton.cdiv(n, block[0]), triton.cdiv(k, block[1]))
    elif narrow != torch.bfloat16:
        a_scale = empty(torch.float32, *((rows, 1) if per_channel else (1,))) if both_narrow else None
        b_scale = empty(torch.float32, *((count, n) if per_channel else (count,)))
    quantisers = "scaled_fp8_quant per_token_quant_int8 per_token_group_quant_fp8 per_token_group_quant_int8"
    for quantiser in quantisers.split():
        names[quantiser] = names[f"sglang_{quantiser}"] = lambda *_, **__: (a, a_scale)
    given = {
        "A": a,
        "B": b,
        "C": empty(torch.bfloat16, TOKENS, CHOSEN, n),
        "A_scale": a_scale,
        "B_scale": b_scale,
        "B_zp": None,
        "topk_weights": empty(torch.float32, TOKENS, CHOSEN),
        **dict.fromkeys(("sorted_token_ids", "expert_ids"), empty(torch.int32, TOKENS * CHOSEN)),
        "num_tokens_post_padded": empty(torch.int32, 1),
        "mul_routed_weight": is_down,
        "top_k": 1 if is_down else CHOSEN,
        "config": entry,
        "compute_type": tl.bfloat16,
        **{f"use_{kind}": dtype == kind for kind in ("fp8_w8a8", "int8_w8a8", "int8_w8a16", "int4_w4a16")},
        "per_channel_quant": per_channel,
        "block_shape": block,
    }
    if project == "sglang":
        by_tma = entry.pop("USE_TMA", False)
        given |= {"a_use_tma": by_tma and is_down, "b_use_tma": by_tma}
        names["invoke_fused_moe_kernel"](bias=None, topk_ids=empty(torch.int32, TOKENS, CHOSEN), **given)
    elif is_down:
        del given["B_zp"]
        names["invoke_fused_moe_triton_kernel"](**given, A_is_sorted=True)
    else:
        names["should_moe_wna16_use_cuda"] = nothing
        names["dispatch_fused_moe_kernel"](**given)
