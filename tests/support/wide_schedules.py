"""Seeded legal schedules from the whole declared domains, far from what `plan` searches.

Fields are drawn blindly and redrawn while a rule objects, so only the rules shape what comes out.
"""

import math
import random

import tileproof as tp
from tileproof.constraints.evaluate import Evaluator
from tileproof.constraints.expr import variables
from tileproof.planner.backends import get_model
from tileproof.targets import instructions

SIZES = (1, 2, 3, 8, 15, 16, 24, 33, 48, 64, 65, 96, 100, 128, 130, 200, 272)
_MAY_RANGE = ("m", "n", "k", "batch", "seq_q", "seq_kv")
VECTORS = (1, 2, 3, 4, 4, 6, 8, 8, 16, 16, 32)
NUMBERS = {
    "stages": (1, 1, 2, 2, 3, 4, 7, 11),
    "split_k": (1, 1, 1, 1, 2, 3, 7),
    "cluster_k": (1, 1, 2, 3, 7),
    "cluster_m": (1, 1, 1, 2, 3, 4, 8),
    "cluster_n": (1, 1, 1, 2, 3, 4, 8),
    "padding": (0, 0, 1, 2, 4, 8, 12, 16, 16, 24, 32, 48, 144),
    "group_m": (1, 2, 3, 5, 16),
    "prefetch": ("none", "none", "first", "all"),
    "repack_a": (0, 0, 0, 1),
    "repack_b": (0, 0, 0, 1),
    "registers": (*range(1, 256), *[255] * 40),
    **dict.fromkeys(("vector_a", "vector_b", "vector_c"), VECTORS),
}


def wide_case(kind, seed):
    """(operation, target, a full schedule that breaks no rule, the sizes to run it at)."""
    rng = random.Random(f"{kind} {seed}")
    while True:
        op, name = _OPERATIONS[kind](rng)
        target = tp.get_target(name)
        op, sizes = _ranged(rng, op)
        if schedule := _legal_schedule(rng, op, target, sizes):
            return op, target, schedule, sizes


def _ranged(rng, op):
    if rng.random() > 0.2:
        return op, {}
    name = rng.choice([name for name in _MAY_RANGE if getattr(op, name, None)])
    size = getattr(op, name)
    step = size & -size
    packed = {"lda": None, "ldb": None} if op.kind == "matmul" else {}
    sizes = tp.Range(step, rng.choice((2, 40)) * size, multiple_of=step)
    return op.replace(**{name: sizes}, **packed), {name: size}


def _matmul(rng):
    dtype = rng.choice(("f16", "f16", "bf16", "bf16", "tf32", "e4m3", "i8", "f32", "f32"))
    given = {name: rng.choice(SIZES) for name in "mnk"}
    given |= {"a_layout": rng.choice(("mk", "km")), "b_layout": rng.choice(("kn", "nk"))}
    if rng.random() < 0.4:
        given["n"] = -(-given["n"] // 16) * 16
    for x in "ab":
        step = rng.choice((1, 2, 4, 16, 16, 16))
        given[f"ld{x}"] = -(-given[given[f"{x}_layout"][1]] // step) * step
    out = rng.choice(("i32", "f32", "f16") if dtype == "i8" else (None, None, "f32", "f16", "e4m3"))
    op = tp.Matmul(
        **given,
        dtype=dtype,
        out_dtype=out,
        acc_dtype="f16" if dtype == "f16" and rng.random() < 0.3 else None,
        batch=rng.choice((None, None, None, 2)),
        bias=rng.random() < 0.3,
        activation=rng.choice((None, None, None, "relu", "relu" if out == "i32" else "gelu")),
    )
    return op, rng.choice(("h100", "h100", "h100", "h100", "l40s", "a100", "b200", "rtx5090"))


def _attention(rng):
    dims = (8, 12, 16, 33, 40, 64, 64, 72, 96, 128)
    dim = rng.choice(dims)
    op = tp.Attention(
        batch=1,
        heads=2,
        kv_heads=rng.choice((1, 2)),
        seq_q=rng.choice(SIZES),
        seq_kv=rng.choice(SIZES),
        head_dim=dim,
        head_dim_v=rng.choice((dim, dim, rng.choice(dims))),
        dtype=rng.choice(("f16", "bf16")),
        causal=rng.random() < 0.5,
    )
    return op, rng.choice(("h100", "h100", "h100", "a100", "rtx5090"))


def _scaled(rng):
    block = rng.choice((32, 32, 64, 128))
    op = tp.ScaledMatmul(
        m=rng.choice(SIZES),
        n=rng.choice(SIZES),
        k=block * rng.choice((1, 2, 3, 4, 6, 8)),
        dtype=rng.choice(("mxfp4", "mxfp8")),
        out_dtype=rng.choice(("bf16", "f32")),
        scale_block=block,
    )
    return op, rng.choice(("h100", "h100", "a100", "rtx5090"))


_OPERATIONS = {"matmul": _matmul, "attention": _attention, "scaled_matmul": _scaled}


def _legal_schedule(rng, op, target, sizes):
    model = get_model(op, target, "cuda")
    offered = instructions(
        target, "bf16" if op.kind == "scaled_matmul" else op.dtype, getattr(op, "acc_dtype", None)
    )
    if not offered:
        return None

    def draw(name):
        return rng.choice(NUMBERS.get(name) or model.fields[name].var.domain)

    shape = (_attention_shape if op.kind == "attention" else _matmul_shape)(rng, op, target, offered)
    values = {name: shape[name] if name in shape else draw(name) for name in model.fields}
    # Both ends and a point between stand for a range; the caller's tp.check has the last word.
    ranges = {name: op.size(name) for name in sizes}
    points = [sizes, *({name: end} for name, size in ranges.items() for end in (size.lo, size.hi))]
    rules = [rule for rule in model.rules if rule.kind != "preference"]

    def broken(values):
        evaluators = [Evaluator(values | point) for point in points]
        return [rule for rule in rules if not all(value(rule.holds) for value in evaluators)]

    failing = broken(values)
    for _ in range(300):
        if not failing:
            # Half of the time, exactly the registers that no_spills asks for.
            (spills,) = (rule for rule in model.rules if rule.id == "no_spills")
            tight = values | {"registers": Evaluator(values | sizes)(spills.needed)}
            return tight if rng.random() < 0.5 and not broken(tight) else values
        names = sorted(variables(rng.choice(failing).holds).keys() & model.fields.keys() - shape.keys())
        if not names:
            return None
        trial = values | {name: draw(name) for name in rng.choices(names, k=rng.choice((1, 1, 2)))}
        if len(still := broken(trial)) <= len(failing):
            values, failing = trial, still
    return None


def _instruction(rng, offered, family=None):
    family = family or rng.choice(sorted({item.family for item in offered.values()}))
    return rng.choice([item for item in offered.values() if item.family == family])


def _roles(rng, consumers, producers):
    roles = {"warps": consumers + producers, "producer_warps": producers}
    if producers % 4 or consumers % 4 or not producers or rng.random() < 0.3:
        return roles | {"producer_registers": 0, "consumer_registers": 0}
    return roles | {
        "producer_registers": rng.choice((24, 32, 40, 56, 72, 136)),
        "consumer_registers": rng.choice(range(48, 257, 8)),
    }


def _matmul_shape(rng, op, target, offered):
    """The fields that must agree with each other, which blind draws would hardly ever do."""
    instruction = _instruction(rng, offered)
    if instruction.family == "fma":
        return _fma_shape(rng)
    wgmma = instruction.family == "wgmma"
    rows = instruction.m * rng.choice((1, 1, 1, 2, 3) if wgmma else (1, 2, 3, 4, 5))
    cols = instruction.n * rng.choice((1, 1, 2, 3, 5, 8) if instruction.n <= 40 else (1,))
    down, across = rng.choice((1, 1, 2, 2, 3, 4)), rng.choice((1, 1, 1, 2, 3))
    by_tma = target.has("tma") and rng.random() < 0.6
    roles = _roles(rng, down * across * instruction.lanes // 32, rng.choice((1, 2, 3, 4, 4, 4, 8)) * by_tma)
    return roles | {
        "instruction": instruction.name,
        "warp_tile_m": rows,
        "warp_tile_n": cols,
        "tile_m": rows * down,
        "tile_n": cols * across,
        "tile_k": instruction.k * rng.choice((1, 2, 2, 3, 4, 4, 5, 8)),
        "threads_x": roles["warps"] * 32,
        "threads_y": 1,
        **{f"bindings.{s}.{axis}": "auto" for s in ("load_a", "load_b", "compute", "store") for axis in "xy"},
    }


def _fma_shape(rng):
    extents = rng.choice(((16, 16), (8, 4), (32, 1), (1, 32), (12, 8), (8, 20), (2, 48), (64, 2), (5, 7)))
    loops = rng.choice(("nm", "nm", "mn", "nn", "mm", ("n", "guard"), ("guard", "m")))
    shape = _roles(rng, -(-extents[0] * extents[1] // 32), 0) | {"instruction": "fma"}
    for loop in "mn":
        shape[f"tile_{loop}"] = shape[f"warp_tile_{loop}"] = rng.choice((1, 2, 3, 4, 4, 6, 8))
    lanes_x = math.gcd(extents[0], 32)
    lanes = (lanes_x, math.gcd(extents[1], 32 // lanes_x))
    for axis, extent, in_warp, loop in zip("xy", extents, lanes, loops, strict=True):
        shape |= {f"threads_{axis}": extent, f"bindings.compute.{axis}": loop}
        if loop != "guard":
            shape[f"tile_{loop}"] *= extent
            shape[f"warp_tile_{loop}"] *= in_warp
    return shape | {"tile_k": rng.choice((1, 2, 3, 4, 6, 8, 12, 16, 32))}


def _attention_shape(rng, op, target, offered):
    qk = _instruction(rng, offered)
    width = -(-op.head_dim_v // 16) * 16
    pv = _instruction(rng, {name: item for name, item in offered.items() if width % item.n == 0}, qk.family)
    wgmma = qk.family == "wgmma"
    rows, issuers = qk.m * rng.choice((1, 1, 1, 2, 3)), rng.choice((1, 2, 3) if wgmma else (1, 2, 3, 4, 5))
    keys = qk.n * rng.choice((1, 2, 3, 4, 6, 10) if qk.n <= 40 else (1,))
    return _roles(rng, issuers * qk.lanes // 32, 4 * wgmma) | {
        "qk_instruction": qk.name,
        "pv_instruction": pv.name,
        "warp_tile_q": rows,
        "tile_q": rows * issuers,
        "warp_tile_kv": keys,
        "tile_kv": keys,
        "tile_heads": rng.choice((1, 1, 2, 4)),
        "split_kv": rng.choice((1, 1, 1, 2, 5)),
        "split_v": 1,
    }
