"""Seeded matmul problems with pinned schedule fields, so that a sweep reaches every family and option."""

import random

import tileproof as tp
from tileproof.targets import instructions
from tileproof.targets.dtypes import itemsize

SIZES = (1, 2, 7, 8, 15, 16, 17, 31, 33, 40, 63, 64, 65, 97, 104, 127, 128, 129, 192, 255, 256, 257)
LARGE_SIZES = (383, 384, 511, 513, 521, 768, 1000, 1021, 1025, 2049, 2304)
OUT_TYPES = {"i8": ("i32", "i32", "f32", "bf16"), "f32": ("f32", "f32", "bf16")}
KINDS = ("wgmma_tma", "wgmma_tma", "wgmma_plain", "mma_plain", "mma_plain", "mma_tma", "fma", "fma", "free")
ORDERS = ("persistent", "flat", "m,n,batch", "batch,n,m", "n,batch,m")


def random_case(seed, large=False):
    """(operation, target, pins). The pins may conflict with each other or with the operation."""
    rng = random.Random(seed)
    kind = KINDS[seed % len(KINDS)]
    dtype = (
        "f32" if kind == "fma" else rng.choice(("f16", "bf16", "f16", "bf16", "tf32", "e4m3", "e5m2", "i8"))
    )
    op = _operation(
        rng, dtype, SIZES + LARGE_SIZES * large, aligned=kind.endswith("tma") and rng.random() < 0.7
    )
    if kind.startswith("wgmma"):
        target = rng.choice(("h100", "h200"))
    elif kind == "mma_tma":
        target = rng.choice(("h100", "b200", "rtx5090"))
    else:
        older = () if dtype.startswith("e") else ("a100", "rtx3090", "a10")
        target = rng.choice(("l40s", "l4", "rtx4090", "h100", "b200", "rtx5090", *older))
    if kind == "free":
        return op, target, {}
    pins = _fma_pins(rng, op) if kind == "fma" else _tensor_core_pins(rng, op, tp.get_target(target), kind)
    pins["stages"] = rng.choice((1, 2, 2, 3, 3, 4, 5))
    pins["index_bits"] = rng.choice((32, 32, 64))
    pins["split_k"] = min(rng.choice((1, 1, 1, 2, 3, 5)), -(-op.k // pins["tile_k"]))
    if pins["split_k"] > 1:
        pins["store"] = "direct"
    if pins.get("cluster_m", 1) * pins.get("cluster_n", 1) == 1:
        pins["grid_order"] = rng.choice(ORDERS)
    if pins.get("producer_warps") and pins.get("grid_order", "flat") in ORDERS[:2]:
        pins["prefetch"] = ("none", "first", "all")[seed // len(KINDS) % 3]
    pins["group_m"] = rng.choice((1, 2, 3, 16))
    pins["cluster_k"] = 1
    if kind == "wgmma_tma" and rng.random() < 0.3:
        pins |= {"tile_m": pins["warp_tile_m"], "tile_n": pins["warp_tile_n"], "grid_order": "persistent"}
        pins |= {"ping_pong": 1, "warps": rng.choice((8, 8, 12)) + pins["producer_warps"]}
        target = few_sms(target)
    elif kind.endswith("tma") and pins["store"] == "tma" and itemsize(op.out_dtype) == 2:
        pins, target = pins | {"defer_store": 1, "grid_order": "persistent"}, few_sms(target)
    elif kind != "fma" and tp.get_target(target).has("cluster") and rng.random() < 0.25:
        room = 8 // (pins.get("cluster_m", 1) * pins.get("cluster_n", 1))
        slices = min(rng.randint(2, room), -(-op.k // pins["tile_k"]))
        pins |= {"split_k": slices, "cluster_k": slices, "store": "direct", "grid_order": "flat"}
    return op, target, pins


def few_sms(target):
    """So that a block of a small problem has several tiles."""
    return tp.get_target(target).model_copy(update={"sm_count": 2, "calibration": None})


def random_plan(seed, large=False):
    """The plan for the first case from `seed` on whose pins are legal, staying within one kind."""
    while True:
        op, target, pins = random_case(seed, large)
        try:
            return tp.plan(op, target, where=pins)
        except tp.Infeasible:
            seed += 100_000 * len(KINDS)


def _operation(rng, dtype, sizes, aligned):
    unit = 16 // itemsize(dtype)
    m, n, k = (rng.choice(sizes) for _ in range(3))
    if rng.random() < 0.5:
        n = -(-n // 16) * 16
    given = {
        "m": m,
        "n": n,
        "k": k,
        "a_layout": rng.choice(("mk", "km")),
        "b_layout": rng.choice(("kn", "nk")),
    }
    for name in "ab":
        row = given[given[f"{name}_layout"][1]]
        if aligned or rng.random() < 0.4:
            step = unit if aligned else rng.choice((1, 2, 4, unit))
            given[f"ld{name}"] = (-(-row // step) + rng.choice((0, 0, 1))) * step
    out_types = OUT_TYPES.get(dtype, (None, None, None, "f32", "f16", "e4m3"))
    given["out_dtype"] = rng.choice(out_types)
    activations = ("relu",) if given["out_dtype"] == "i32" else ("relu", "gelu", "silu")
    return tp.Matmul(
        **given,
        dtype=dtype,
        acc_dtype="f16" if dtype == "f16" and rng.random() < 0.3 else None,
        batch=rng.choice((None, None, None, 1, 2, 3)),
        bias=rng.random() < 0.4,
        activation=rng.choice(activations) if rng.random() < 0.4 else None,
    )


def _store(rng, op, choices):
    aligned = op.n * itemsize(op.out_dtype) % 16 == 0
    return rng.choice([store for store in choices if aligned or store != "tma"])


def _tensor_core_pins(rng, op, target, kind):
    family, pipeline = kind.split("_")
    offered = [
        item for item in instructions(target, op.dtype, op.acc_dtype).values() if item.family == family
    ]
    instruction = rng.choice([item for item in offered if item.n <= 128 or rng.random() < 0.3])
    if family == "wgmma":
        repeats = (rng.choice((1, 1, 2)), rng.choice((1, 2, 4))) if instruction.n <= 32 else (1, 1)
        issuers = rng.choice(((1, 1), (2, 1), (1, 2), (2, 1)))
    else:
        repeats, issuers = (
            (rng.choice((1, 2, 3, 4)), rng.choice((1, 2, 3, 4))),
            (rng.choice((1, 2, 4)), rng.choice((1, 2))),
        )
    warp_m, warp_n = instruction.m * repeats[0], instruction.n * repeats[1]
    pins = {
        "instruction": instruction.name,
        "warp_tile_m": warp_m,
        "warp_tile_n": warp_n,
        "tile_m": warp_m * issuers[0],
        "tile_n": warp_n * issuers[1],
        "tile_k": instruction.k * rng.choice((1, 2, 3, 4, 4, 8)),
        "swizzle": rng.choice((128, 128, 64, 32, 0)),
        "store": _store(
            rng, op, ("direct", "staged", "tma", "tma") if target.has("tma") else ("direct", "staged")
        ),
    }
    if family == "wgmma" and random.Random(repr(pins)).random() < 0.4:
        pins["instruction"] += "_swapped"
        for name in ("tile", "warp_tile"):
            pins[f"{name}_m"], pins[f"{name}_n"] = pins[f"{name}_n"], pins[f"{name}_m"]
        if itemsize(op.out_dtype) != 2 or instruction.n % 16:
            pins["store"] = "direct"
    if pipeline == "tma":
        pins["producer_warps"] = rng.choice((1, 4))
        if target.has("multicast"):
            pins["cluster_m"], pins["cluster_n"] = rng.choice(((1, 1), (1, 1), (2, 1), (1, 2), (2, 2)))
    else:
        pins["producer_warps"] = 0
        pins |= _load_pins(rng)
        if family == "mma" and pins["swizzle"] == 0:
            pins["padding"] = rng.choice((0, 16))
    return pins


def _load_pins(rng):
    pins = {}
    for name in "ab":
        if rng.random() < 0.3:
            pins |= {f"load_{name}": "sync", f"repack_{name}": int(rng.random() < 0.3)}
        elif rng.random() < 0.5:
            pins[f"repack_{name}"] = 0
    return pins


def _fma_pins(rng, op):
    extents = {"x": rng.choice((8, 16, 32)), "y": rng.choice((4, 8, 16))}
    compute = dict(zip("xy", rng.choice(("nm", "nm", "mn", ("n", "guard"))), strict=True))
    pins = {"threads_x": extents["x"], "threads_y": extents["y"], "tile_k": rng.choice((4, 5, 8, 16, 32))}
    for loop in "mn":
        per_thread = rng.choice((1, 2, 3, 4, 8))
        sharing = [extents[axis] for axis in "xy" if compute[axis] == loop]
        pins[f"tile_{loop}"] = per_thread * (sharing[0] if sharing else 1)
    pins["store"] = rng.choice(("direct", "staged"))
    pins["swizzle"], pins["padding"] = rng.choice(((128, 0), (0, 0), (0, 16), (0, 4)))
    bound = {"compute": compute}
    for stage, loops in (("load_a", "mk"), ("load_b", "kn"), ("store", "mn")):
        if stage != "store" or pins["store"] == "staged":
            bound[stage] = {axis: rng.choice((*loops, *loops, "guard")) for axis in "xy"}
    for stage, axes in bound.items():
        pins |= {f"bindings.{stage}.{axis}": loop for axis, loop in axes.items()}
    return pins | _load_pins(rng)
