"""One small plan of each kernel family, with several tiles a block and more steps than stages."""

from functools import cache

import numpy as np
from matmul_cases import few_sms

import tileproof as tp
from tileproof.planner.analysis.simulator import SimulationFault, simulate
from tileproof.targets.dtypes import numpy_dtype


def _tiles(m, n, k, warp_m, warp_n, **others):
    return {
        "tile_m": m,
        "tile_n": n,
        "tile_k": k,
        "warp_tile_m": warp_m,
        "warp_tile_n": warp_n,
        "split_k": 1,
        **others,
    }


def _attention(seq):
    return tp.Attention(batch=1, heads=2, seq_q=seq, seq_kv=seq, head_dim=64, dtype="f16", causal=True)


# Whatever shapes the code is pinned, so that a change of the cost model leaves the mutants as they are.
_PLAIN = {"swizzle": 128, "repack_a": 0, "repack_b": 0, "vector_a": 8, "vector_b": 8, "group_m": 16}
_PLAIN |= {"prefetch": "none"}
_RING = {**_PLAIN, "load_a": "tma", "load_b": "tma", "grid_order": "persistent", "cluster_n": 1}
_RING |= {"ping_pong": 0, "defer_store": 0}
_LOOP = {**_PLAIN, "producer_warps": 0, "load_a": "async", "load_b": "async"}
_WGMMA, _MMA = {"instruction": "wgmma_64x128x16"}, {"instruction": "mma_16x8x16"}
_FLASH = {"tile_q": 128, "tile_kv": 64, "stages": 2, "q_operand": "shared", "p_operand": "registers"}

FAMILIES = {
    "wgmma ring": (
        tp.Matmul(m=500, n=256, k=320, dtype="bf16"), "h100",
        _tiles(128, 128, 64, 64, 128, **_RING, **_WGMMA, stages=3, cluster_m=2, store="tma"),
    ),
    "mma ring": (
        tp.Matmul(m=630, n=64, k=256, dtype="f16"), "h100",
        _tiles(64, 64, 64, 32, 32, **_RING, **_MMA, stages=2, cluster_m=1, store="direct"),
    ),
    "mma multistage": (
        tp.Matmul(m=100, n=72, k=168, dtype="f16"), "a100",
        _tiles(64, 64, 32, 32, 32, **_LOOP, **_MMA, stages=3, store="staged", grid_order="m,n,batch")
        | {"reuse_shared": 1},
    ),
    "wgmma multistage": (
        tp.Matmul(m=130, n=128, k=384, dtype="bf16"), "h100",
        _tiles(128, 128, 64, 64, 128, **_LOOP, **_WGMMA, stages=2, grid_order="flat")
        | {"split_k": 2, "cluster_k": 1, "store": "direct"},
    ),
    "fma": (
        tp.Matmul(m=70, n=50, k=45, dtype="f32"), "a100",
        _tiles(32, 32, 8, 4, 32, threads_x=16, threads_y=16, stages=1, store="direct", grid_order="n,m,batch")
        | {"load_a": "sync", "load_b": "sync", "repack_a": 1, "repack_b": 1},
    ),
    "wgmma attention": (
        _attention(500), "h100",
        _FLASH | {"qk_instruction": "wgmma_64x64x16", "overlap": 1, "ping_pong": 1}
        | {"grid_order": "persistent", "store": "tma", "pair_tiles": 1, "store_swizzle": 128},
    ),
    "mma attention": (_attention(200), "a100", _FLASH | {"store": "staged", "warp_tile_q": 32, "load": "async"}),
    "scaled matmul": (
        tp.ScaledMatmul(m=100, n=72, k=256, dtype="mxfp4"), "a100",
        {"tile_m": 64, "tile_n": 64, "tile_k": 64, "stages": 2, "split_k": 1, "load_a": "async", "load_b": "async"},
    ),
}  # fmt: skip


@cache
def family_module(name):
    op, target, pins = FAMILIES[name]
    return tp.lower(tp.plan(op, few_sms(target), where=pins)).ir


def random_inputs(module, sizes=None):
    from tileproof.constraints.evaluate import evaluate

    rng, arrays = np.random.default_rng(0), {}
    for tensor in (item for item in module.tensors if item.role == "input"):
        shape = [evaluate(extent, sizes or {}) for extent in tensor.shape]
        values = rng.integers(122, 130, shape) if tensor.dtype == "u8" else rng.standard_normal(shape)
        array = values.astype(numpy_dtype(tensor.dtype))
        arrays[tensor.name] = array.swapaxes(-1, -2) if tensor.transposed else array
    return arrays


def simulated(module, sizes=None, **options):
    """The simulation of a module on random inputs, or the fault that stopped it."""
    try:
        return simulate(module, random_inputs(module, sizes), sample=False, detect_races=True, **options)
    except SimulationFault as fault:
        return fault


def judged(k, sizes=None):
    """The obligations that are refuted, once the simulator agrees on whether there are any."""
    report = tp.verify(k)
    assert report.status != "unknown", str(report)
    assert isinstance(simulated(k.module(), sizes), SimulationFault) != report.ok, str(report)
    return {finding.obligation for finding in report.findings}
