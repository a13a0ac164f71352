"""Seeded problems of every operation and lowering, serving shapes included, and pins to try against them."""

import random
from contextlib import suppress

import tileproof as tp
from tileproof.constraints.conflicts import holding
from tileproof.constraints.outcome import Budget
from tileproof.constraints.space import Space
from tileproof.planner.search.question import Question
from tileproof.planner.search.requirements import read_requirements

NVIDIA = ("h100", "h100", "h100", "a100", "l40s", "l4", "rtx5090", "b200")
AMD = ("mi300x", "mi355x", "mi250x")
_F32_SCALES = {"sa": "f32", "sb": "f32"}
_FORMULAS = (
    ("silu(sum(x[m,k] * gate[n,k])) * sum(x[m,k] * up[n,k])", "bf16", {}),
    ("sum(a[m,k] * b[n,k]) * sa[m] * sb[n] + c[m,n]", "e4m3", _F32_SCALES | {"c": "bf16"}),
    ("sum(a[m,k] * sa[m,k//128] * b[n,k] * sb[n//128,k//128])", "e4m3", _F32_SCALES),
    ("sum(x[m,k] * (w[n,k] - 8) * s[n,k//128])", "bf16", {"w": "u4"}),
    ("sum(x[m,k] * w[n,k] * s[n])", "f16", {"w": "i8"}),
    ("sum(x[m,k] * g[k] * w[n,k]) * rsqrt(sum(x[m,k]**2) / 4096 + eps)", "bf16", {}),
    ("alpha * sum(x[k,m] * y[k,n])", "f16", {}),
    (
        "silu(sum(x[m,k] * g[n,k] * sg[n,k//128])) * sum(x[m,k] * u[n,k] * su[n,k//128])",
        "bf16",
        {"g": "i4", "u": "i4"},
    ),
    ("sum(a[m,k] * sa[m,k//32] * b[n,k] * sb[n,k//32])", "bf16", {"a": "i8", "b": "i4"}),
)


def _size(rng, lo, hi):
    """Spread evenly over the powers of two, and more often round than not."""
    size = round(lo * (hi / lo) ** rng.random())
    unit = rng.choice((1, 8, 64, 128, 1 << size.bit_length() - 1))
    return max(size // unit * unit, lo)


def _matmul(rng):
    m = _size(rng, 1, 256) if rng.random() < 0.4 else _size(rng, 64, 32768)
    dtype = rng.choice(("bf16", "bf16", "f16", "e4m3", "i8", "tf32", "f32"))
    return tp.Matmul(
        m=tp.Range(1, m + 1) if rng.random() < 0.1 else m,
        n=_size(rng, 64, 131072),
        k=_size(rng, 16, 32768),
        batch=rng.choice((1, 1, 1, 1, 3, 32)),
        dtype=dtype,
        b_layout=rng.choice(("nk", "nk", "kn")),
    )


def _scaled_matmul(rng):
    sizes = {"m": _size(rng, 1, 16384), "n": _size(rng, 128, 32768), "k": 128 * _size(rng, 1, 128)}
    return tp.ScaledMatmul(**sizes, dtype=rng.choice(("mxfp4", "mxfp8")))


def _attention(rng):
    decoding, keys, kv_heads = rng.random() < 0.6, _size(rng, 128, 262144), rng.choice((1, 2, 8, 8, 32))
    return tp.Attention(
        batch=_size(rng, 1, 256 if decoding else 8),
        heads=kv_heads * rng.choice((1, 4, 8)),
        kv_heads=kv_heads,
        seq_q=rng.choice((1, 1, 4, 16, 128)) if decoding else keys,
        seq_kv=tp.Range(128, keys + 1) if decoding and rng.random() < 0.15 else keys,
        head_dim=rng.choice((64, 80, 128, 128, 256)),
        dtype=rng.choice(("f16", "bf16")),
        causal=rng.random() < 0.6,
        **rng.choice(({}, {}, {}, {"window": 1024}, {"softcap": 30.0}, {"varlen": True}, {"page_size": 64})),
    )


def _tokens(rng):
    count = _size(rng, 1, 256) if rng.random() < 0.4 else _size(rng, 64, 32768)
    return tp.Range(1, count + 1) if rng.random() < 0.1 else count


def _formula(rng):
    text, dtype, dtypes = rng.choice(_FORMULAS)
    sizes = {"m": _tokens(rng), "n": _size(rng, 128, 32768), "k": 128 * _size(rng, 1, 128)}
    return tp.Compute(f"out[m,n] = {text}", sizes, dtype, dtypes=dtypes)


def _convolution(rng):
    side, window = _size(rng, 7, 224), rng.choice((1, 3, 3, 3, 5, 7))
    channels = _size(rng, 3, 1280), _size(rng, 16, 1280)
    return tp.Conv2d(
        *(_size(rng, 1, 128), side, side, *channels, window, rng.choice((1, 1, 2)), window // 2),
        dtype=rng.choice(("bf16", "bf16", "f16", "e4m3", "tf32", "f32")),
        bias=rng.random() < 0.5,
    )


def _grouped(rng):
    dtype, scales = rng.choice((("bf16", None), ("f16", None), ("e4m3", "row"), ("e4m3", "block")))
    sizes = _size(rng, 2, 256), _tokens(rng), _size(rng, 128, 32768), 128 * _size(rng, 1, 64)
    return tp.GroupedMatmul(*sizes, dtype, scales=scales)


_OPERATIONS = (*[_matmul, _attention] * 3, *[_formula] * 2, _scaled_matmul, _convolution, _grouped)


def planning_case(seed):
    """`plan`'s arguments. A third have other requirements, so some have no schedule."""
    rng = random.Random(seed)
    while True:
        gpus = AMD if rng.random() < 0.2 else NVIDIA
        targets = sorted(set(rng.sample(gpus, 2 if rng.random() < 0.1 else 1)))
        lowering = rng.choice((None, None, None, None, "triton", "hardware"))
        with suppress(tp.InputError):  # not every lowering has every operation and type
            op = rng.choice(_OPERATIONS)(rng)
            case = {"op": op, "target": targets, "lowering": lowering}
            where = rng.sample(searched_pins(case), rng.choice((0, 0, 0, 0, 1, 2)))
            return case | {"where": where}


def searched_pins(case):
    fields = Question.of(case["op"], case["target"], case["lowering"]).model.fields
    return [{name: value} for name, item in fields.items() for value in item.search if item.search[1:]]


def cheaper_pins(case, best, count, seed):
    """Of `count` random pins, those that give a cheaper plan than `best`, each with that plan."""
    pins, question = searched_pins(case), Question.of(case["op"], case["target"], case["lowering"])
    for pin in random.Random(seed).sample(pins, min(count, len(pins))):
        where = [*case["where"], pin]
        # Unlike `plan`, this does not go on to explain a pin that cannot hold.
        asked = question.requiring(read_requirements(where, question.model))
        sure = holding(asked.rules, asked.requirements, asked.model.guarantees)
        if Space(asked.model, Budget()).find(sure) is not None:
            pinned = tp.plan(**case | {"where": where})
            if pinned.predicted_us < best.predicted_us:
                yield pin, pinned
