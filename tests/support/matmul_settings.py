"""One small legal schedule for each kind of CUDA matmul kernel, for tests to change a field at a time."""

import math

from witnesses import Setting

import tileproof as tp

STAGES = ("load_a", "load_b", "compute", "store")


def warps(count):
    return {"warps": count, "threads_x": 32 * count}


def tile(m, n, down=1, across=1):
    """A warp tile, and how many of them make the block's."""
    return {"warp_tile_m": m, "warp_tile_n": n, "tile_m": m * down, "tile_n": n * across}


def thread_tiles(m, n, threads_y, threads_x):
    """For fma with x on n and y on m: a thread's tile, and the block's threads."""
    lanes_x = math.gcd(threads_x, 32)
    lanes_y = math.gcd(threads_y, 32 // lanes_x)
    return tile(m * lanes_y, n * lanes_x, threads_y // lanes_y, threads_x // lanes_x) | {
        "threads_x": threads_x,
        "threads_y": threads_y,
        "warps": -(-threads_x * threads_y // 32),
    }


def bound(stage, x, y):
    return {f"bindings.{stage}.x": x, f"bindings.{stage}.y": y}


def loads(path, vector):
    return {"load_a": path, "load_b": path, "vector_a": vector, "vector_b": vector}


MMA = Setting(
    tp.Matmul(m=64, n=64, k=128, dtype="f16"),
    "a100",
    {
        **tile(32, 32),
        **warps(1),
        **loads("async", 8),
        **dict.fromkeys(("split_k", "cluster_k", "cluster_m", "cluster_n", "threads_y", "group_m"), 1),
        **dict.fromkeys(("producer_warps", "producer_registers", "consumer_registers"), 0),
        **dict.fromkeys(("repack_a", "repack_b", "padding", "reuse_shared", "ping_pong", "defer_store"), 0),
        **{f"bindings.{stage}.{axis}": "auto" for stage in STAGES for axis in "xy"},
        "prefetch": "none",
        "tile_k": 32,
        "instruction": "mma_16x8x16",
        "registers": 168,
        "stages": 2,
        "swizzle": 128,
        "store": "direct",
        "vector_c": 8,
        "index_bits": 32,
        "grid_order": "flat",
    },
)
WGMMA = MMA.on("h100").but(tile(64, 32), warps(4), instruction="wgmma_64x32x16")
RING = WGMMA.but(warps(5), loads("tma", 8), producer_warps=1)
TRADING = RING.but(warps(8), producer_warps=4, registers=128, producer_registers=40, consumer_registers=208)
FMA = MMA.of(dtype="f32", out_dtype="f32").but(
    thread_tiles(4, 4, 8, 8),
    loads("async", 4),
    bound("load_a", "k", "m"),
    bound("load_b", "n", "k"),
    bound("compute", "n", "m"),
    bound("store", "n", "m"),
    instruction="fma",
    vector_c=4,
)
