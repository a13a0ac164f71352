"""Random contractions drawn from the notation's grammar, and a reference that shares no code with tileproof's."""

import contextlib
import itertools
import math
import random

import numpy as np
from matmul_cases import few_sms

import tileproof as tp
from tileproof.targets.dtypes import numpy_dtype

_UNARY = ("relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh", "abs", "-")
_TYPES = [("bf16", "bf16")] * 5 + [("f16", "f16")] * 2 + [("e4m3", "e4m3")] * 3 + [
    ("f32", "f32"), ("tf32", "tf32"), ("i8", "i8"), ("e5m2", "e5m2"), ("bf16", "u4"), ("f16", "i4"), ("bf16", "e2m1"),
    ("e2m1", "e2m1"), ("bf16", "e4m3"), ("f16", "i8"), ("u8", "bf16"), ("f16", "bf16"), ("e4m3", "e5m2"), ("f32", "u4"),
]  # fmt: skip
_PINS = {
    "split_k": (2, 3), "store": ("tma", "direct", "staged"), "repack_a": (0, 1), "repack_b": (0, 1),
    "producer_warps": (0, 1), "cluster_m": (2,), "cluster_n": (2,), "grid_order": ("flat", "persistent"),
    "family": ("mma", "wgmma"), "tile_m": (128,), "tile_n": (128,), "stages": (1, 2), "swap": (1,),
    "prefetch": ("first", "all"),
    "cluster_k": (2, 3, 4),
}  # fmt: skip


class _Draw:
    def __init__(self, seed, longest):
        self.rng = rng = random.Random(seed)
        names = iter(rng.sample("abcdeghijklmnpqrst", 12))
        counts = [
            rng.choice(each)
            for each in (
                (0, 0, 0, 1, 1, 2),
                (1, 1, 1, 1, 2, 2, 3, 0),
                (1, 1, 1, 1, 1, 2, 0),
                (1, 1, 1, 2, 2, 3),
            )
        ]
        counts[1] += not any(counts[:3])
        self.batch, self.rows, self.cols, self.summed = groups = [
            list(itertools.islice(names, n)) for n in counts
        ]
        self.sizes, self.dtypes, self.shapes, self.strides = {}, {}, {}, {}
        for axes, most in zip(groups, (4, longest, longest, 2 * longest), strict=True):
            for axis in axes[:-1]:
                self.sizes[axis] = rng.randint(1, 3 if axes is not self.rows else 7)
                most = max(most // self.sizes[axis], 2)
            for axis in axes[-1:]:
                unit = min(rng.choice((1, 8, 8, 16, 32, 128)), most)
                self.sizes[axis] = unit * rng.randint(1, most // unit)
        self.tensors = (f"{letter}{number}" for number in itertools.count() for letter in "xwyzuv")

    def read(self, subscripts, dtype, shape=None):
        name = next(self.tensors)
        self.dtypes[name] = dtype
        if shape:
            self.shapes[name] = tuple(shape)
        return f"{name}[{','.join(subscripts)}]"

    def lead(self, own, dtype):
        rng, packed = self.rng, dtype in ("u4", "i4", "e2m1")
        axes = [*self.batch, *own, *self.summed]
        if rng.random() < 0.2:
            rng.shuffle(axes)
        elif rng.random() < 0.2:
            axes = [*self.batch, *self.summed, *own]
        if packed:
            self.even.add(axes[-1])
        subscripts, shape = {axis: axis for axis in axes}, {axis: axis for axis in axes}
        free = [axis for axis in axes if axis != axes[-1] or not packed]
        for row, tap in zip(own, self.summed[:-1], strict=False):
            if row in free and tap in free and rng.random() < 0.6:
                step, apart = rng.choice((1, 1, 2, 3)), rng.choice((1, 1, 2, -1))
                subscripts[row] = f"{step}*{row} + {apart}*{tap} - {rng.randint(0, 2)}"
                shape[row] = f"{step}*{row} + {rng.randint(0, 2)}"
                del subscripts[tap]
        for axis in (axis for axis in free if subscripts.get(axis) == axis and rng.random() < 0.08):
            subscripts[axis] = rng.choice(
                (f"{axis} + 3", f"{axis} - 1", f"{axis}//2", f"2*{axis}", f"5 - {axis}")
            )
        plain = all(axis == at for axis, at in subscripts.items())
        text = self.read(subscripts.values(), dtype, None if plain else [shape[axis] for axis in subscripts])
        if plain and not packed:
            self.stride(text, axes)
        return text

    def stride(self, read, axes):
        if self.rng.random() < 0.15:
            order = self.rng.sample(axes, len(axes)) if self.rng.random() < 0.3 else axes[::-1]
            self.strided.append((read.partition("[")[0], axes, order))

    def beside(self, own):
        """A scale or an offset, by row, by block or along the sum."""
        rng, k = self.rng, self.summed[-1]
        blocks = [
            rng.choice((axis, axis, f"{axis}//{rng.choice((2, 16, 128))}"))
            for axis in own
            if rng.random() < 0.8
        ]
        along = rng.choice(
            ([f"{k}//128"], [f"{k}//128"], [f"{k}//{rng.choice((3, 32, 64))}"], [k], self.summed[:1], [])
        )
        return [*self.batch[: rng.randint(0, 2)], *blocks, *along] or [k]

    def factor(self, own, dtype):
        rng, text = self.rng, self.lead(own, dtype)
        narrow = dtype in ("u4", "i4", "e2m1", "u8", "e4m3")
        if dtype in ("u4", "u8") and rng.random() < 0.8:
            text = f"({text} - {rng.choice(('8', self.read(self.beside(own), 'f16')))})"
        elif rng.random() < 0.08:
            text = f"{rng.choice(_UNARY)}({text})"
        if rng.random() < (0.7 if narrow else 0.15):
            scale = rng.choice(("f32", "f16", "bf16", "e8m0"))
            text += f" {'/' if scale != 'e8m0' and rng.random() < 0.1 else '*'} {self.read(self.beside(own), scale)}"
        return text

    def other(self, out):
        rng = self.rng
        if rng.random() < 0.3:
            return rng.choice(("alpha", "beta", "0.5", "2", "-3"))
        axes = (
            rng.choice((out, out, self.cols, self.cols, self.rows, rng.sample(out, rng.randint(1, len(out)))))
            or out
        )
        subscripts = [f"{axis}//4" if rng.random() < 0.1 else axis for axis in axes]
        return self.read(subscripts, rng.choice(("f32", "bf16", "f16", "bf16", "e4m3", "i8")))

    def finish(self, text, out):
        rng, other = self.rng, self.other
        for _ in range(rng.choice((0, 1, 1, 2, 3))):
            text = rng.choice((
                lambda x: f"{rng.choice(_UNARY)}({x})",
                lambda x: f"{rng.choice(_UNARY)}({x})",
                lambda x: f"({x} {rng.choice('+-*')} {other(out)})",
                lambda x: f"({other(out)} {rng.choice('+-*')} {x})",
                lambda x: f"({x} {rng.choice('+-*')} {other(out)})",
                lambda x: f"{rng.choice(('min', 'max'))}({x}, {other(out)})",
                lambda x: f"{rng.choice(('sqrt', 'rsqrt', 'log'))}(abs({x}) + 1)",
                lambda x: f"exp(clamp({x}, -4, 2))",
                lambda x: f"({x} / (1 + ({other(out)})**2))",
            ))(text)  # fmt: skip
        return text

    def operation(self, ranges):
        rng, self.even, self.strided = self.rng, set(), []
        out = [*self.batch, *self.rows, *self.cols]
        if rng.random() < 0.25:
            rng.shuffle(out)
        types = rng.choice(_TYPES)
        factors, sums = [self.factor(self.rows, types[0]), self.factor(self.cols, types[1])], []
        for _ in range(rng.choice((1, 1, 1, 1, 2, 2, 3))):
            sums.append(self.finish(f"sum({' * '.join(factors)})", out))
            last, side = len(sums) == 3, rng.randrange(2)
            factors[side] = factors[side] if last else self.factor((self.rows, self.cols)[side], types[side])
        value = sums[0]
        for item in sums[1:]:
            value = f"{value} {rng.choice('+*')} {item}"
        self.stride("out[", out)
        sizes = {axis: size + size % 2 * (axis in self.even) for axis, size in self.sizes.items()}
        for name, axes, order in self.strided:
            steps, step = {}, rng.choice((1, 1, 1, 2))
            for axis in order:
                steps[axis], step = step, step * sizes[axis] + rng.choice((0, 0, 1, 8, 64))
            self.strides[name] = tuple(steps[axis] for axis in axes)
        told = sorted(set(sizes) - set(self.summed[:-1] if self.shapes else ()))
        for axis in rng.sample(told, 2)[: rng.choice((0, 0, 0, 1, 1, 2)) * ranges]:
            unit = math.gcd(sizes[axis], rng.choice((1, 8, 32)) * (1 + (axis in self.even)))
            sizes[axis] = tp.Range(unit, sizes[axis], unit)
        used = {name for name in self.dtypes if f"{name}[" in value} | {"out"}
        dtypes, shapes, strides = (
            {n: x[n] for n in x if n in used} for x in (self.dtypes, self.shapes, self.strides)
        )
        out_dtype = rng.choice((None, None, None, "f32", "f32", "bf16", "e4m3"))
        if out_dtype is None and types[0] == "f16":
            out_dtype = "f16" if types[1] == "f16" and "i8" not in dtypes.values() else "f32"
        return tp.Compute(
            f"out[{','.join(out)}] = {value}", sizes, types[0], out_dtype, dtypes, shapes, strides
        )


def random_formula(seed, longest=64, ranges=True):
    """`longest` bounds the rows and the columns, and twice that the terms of a sum."""
    try:
        return _Draw(seed, longest).operation(ranges)
    except tp.InputError as error:
        assert "no input's shape tells" in str(error)
        return _Draw(seed, longest).operation(False)


def random_convolution(seed, longest=64):
    rng = random.Random(seed)
    taps, stride, dilation = (
        [rng.choice(values) for _ in "hw"] for values in ((1, 3, 3, 2, 5), (1, 1, 2, 3), (1, 1, 1, 2))
    )
    height, width = (rng.randint(9, 9 + longest // 8) for _ in "hw")
    return tp.Conv2d(
        rng.choice((1, 2, 3, tp.Range(1, 3))), rng.choice((height, height, tp.Range(9, height))), width,
        rng.choice((3, 8, 16, 40, 64)), rng.choice((5, 8, 24, longest)),
        taps, stride, (rng.randint(0, 2), rng.randint(0, 2)), dilation,
        rng.choice(("bf16", "bf16", "f16", "f32", "tf32", "i8", "e4m3")),
        rng.random() < 0.5, rng.choice((None, "relu")),
    )  # fmt: skip


def random_grouped(seed, longest=64):
    rng = random.Random(seed)
    groups, m = rng.randint(1, 12), rng.randint(1, 3 * longest)
    n, k = (rng.choice((8, 16, 64, 1)) * rng.randint(1, longest // 24 + 1) for _ in "nk")
    dtype, scales = rng.choice(
        (("bf16", None), ("f16", None), ("e4m3", "row"), ("e4m3", "block"), ("e5m2", None))
    )
    return tp.GroupedMatmul(groups, rng.choice((m, tp.Range(1, m))), n, k, dtype, scales=scales)


def any_ends(op, seed):
    """Out of order, negative and past the last row."""
    rng = np.random.default_rng(seed)
    return rng.choice([-(2**31), -1, 0, 2**31 - 1, *rng.integers(0, 2 * op.m, 8)], op.groups).astype(np.int32)


def formula_plan(seed, longest, targets=("h100", "h100", "h100", "a100", "l40s"), usual=()):
    draw = {0: random_convolution, 1: random_grouped}.get(seed % 12, random_formula)
    op, target = draw(seed, longest), targets[seed % len(targets)]
    cannot_convert = (target, op.out_dtype) == ("a100", "e4m3")
    return random_plan(op, "l40s" if cannot_convert else target, seed, usual)


def random_plan(op, target, seed, usual=()):
    """With a field or two pinned, where that is feasible, so that every way of loading and storing turns up."""
    rng = random.Random(seed)
    where = {name: rng.choice(_PINS[name]) for name in rng.sample(sorted(_PINS), rng.choice((0, 1, 2)))}
    where |= {"family": "wgmma"} if target == "h100" and not usual and rng.random() < 0.4 else {}
    if where.get("family") == "wgmma" and not usual and rng.random() < 0.5:
        where, target = where | {rng.choice(("ping_pong", "defer_store")): 1}, few_sms(target)
    for pins in (dict(usual) | where, dict(usual)):
        with contextlib.suppress(tp.Infeasible):
            return tp.plan(op, target, where=pins)
    return tp.plan(op, target)


class _Tensor:
    def __init__(self, values, dtype):
        if dtype in ("u4", "i4", "e2m1"):
            values = (
                np.stack((values & 15, values >> 4), -1)
                .reshape(*values.shape[:-1], -1)
                .view(numpy_dtype(dtype))
            )
        self.values = values.astype(np.float64)

    def __getitem__(self, index):
        index = np.broadcast_arrays(*(index if isinstance(index, tuple) else (index,)))
        inside = np.all([(0 <= at) & (at < n) for at, n in zip(index, self.values.shape, strict=True)], 0)
        return np.where(inside, self.values[tuple(at * inside for at in index)], 0)


def brute_force(op, inputs):
    """Python evaluates the formula's own text, over every point of every axis at once."""
    out, _, value = op.formula.partition("=")
    kept = out.strip()[4:-1].split(",")
    axes = [*kept, *(axis for axis in op.sizes if axis not in kept)]
    shape = [int(op.size(axis)) for axis in axes]
    erf = np.vectorize(math.erf)
    names = {
        **dict(zip(axes, np.indices(shape, sparse=True), strict=True)),
        **{name: _Tensor(x, op.dtypes[name]) if name in op.dtypes else x for name, x in inputs.items()},
        **{name: getattr(np, name) for name in ("tanh", "abs", "exp", "log", "sqrt")},
        "sum": lambda x: np.broadcast_to(x, shape).sum(tuple(range(len(kept), len(axes))), keepdims=True),
        "relu": lambda x: np.maximum(x, 0),
        "gelu": lambda x: x / 2 * (1 + erf(x / 2**0.5)),
        "gelu_tanh": lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
        "silu": lambda x: x / 2 * (1 + np.tanh(x / 2)),
        "sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
        "rsqrt": lambda x: x**-0.5,
        "min": np.minimum,
        "max": np.maximum,
        "clamp": np.clip,
    }
    result = eval(value, names).reshape(shape[: len(kept)])
    return result.clip(-448, 448) if op.out_dtype == "e4m3" else result
