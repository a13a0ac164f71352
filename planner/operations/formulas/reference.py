"""A contraction in float64, with the error that a right kernel typically has."""

import math
import string
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tileproof.planner.operations.accuracy import F32_TOLERANCE, SumError, sum_error
from tileproof.planner.operations.float64 import Array, Float64, Piece, roundoff
from tileproof.planner.operations.formulas.contraction import Contraction, Factor
from tileproof.planner.operations.formulas.notation import (
    Accumulated,
    Argument,
    Call,
    Node,
    Number,
    Read,
    axes_of,
)
from tileproof.targets.dtypes import bits, float_info, numpy_dtype

_GATHERED_ELEMENTS = 2**26
_APPROXIMATION = 2.0**-20  # of the hardware's exp2, log2 and reciprocal, and of what is built from them
_STEEPEST = {"gelu": 1.13, "gelu_tanh": 1.13, "silu": 1.1, "sigmoid": 0.25, "tanh": 1.0}


def _sigmoid(f64: Float64, x: Any) -> Any:
    return f64.xp.exp(x.clip(None, 0)) / (1 + f64.xp.exp(-abs(x)))


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": lambda f64, x, y: x + y,
    "sub": lambda f64, x, y: x - y,
    "mul": lambda f64, x, y: x * y,
    "div": lambda f64, x, y: x / y,
    "neg": lambda f64, x: -x,
    "abs": lambda f64, x: abs(x),
    "min": lambda f64, x, y: f64.xp.minimum(x, y),
    "max": lambda f64, x, y: f64.xp.maximum(x, y),
    "relu": lambda f64, x: x.clip(0, None),
    "gelu": lambda f64, x: x * (1 + f64.erf(x * math.sqrt(0.5))) / 2,
    "gelu_tanh": lambda f64, x: x * (1 + f64.xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "silu": lambda f64, x: x * _sigmoid(f64, x),
    "sigmoid": _sigmoid,
    "tanh": lambda f64, x: f64.xp.tanh(x),
    "exp": lambda f64, x: f64.xp.exp(x),
    "log": lambda f64, x: f64.xp.log(x),
    "sqrt": lambda f64, x: f64.xp.sqrt(x),
    "rsqrt": lambda f64, x: 1 / f64.xp.sqrt(x),
}


def expected(c: Contraction, f64: Float64, inputs: Mapping[str, Any], piece: Piece) -> tuple[Any, Any]:
    """As `Operation.expected`."""
    groups, rows, cols = piece
    if c.groups:
        return _by_group(c, f64, inputs, piece)
    whole = _Piece(c, f64, inputs, piece)
    if len(groups) == 1 or whole.gathered <= _GATHERED_ELEMENTS:
        return whole.result()
    halves = (expected(c, f64, inputs, (half, rows, cols)) for half in np.array_split(groups, 2))
    values, errors = zip(*halves, strict=True)
    return f64.xp.concatenate(values), f64.xp.concatenate(errors)


def group_of_rows(ends: Array, rows: Array) -> Array:
    """The first group that ends after each row; the number of groups where none does."""
    return np.searchsorted(np.maximum.accumulate(ends.astype(np.int64)), rows, side="right")


def _by_group(c: Contraction, f64: Float64, inputs: Mapping[str, Any], piece: Piece) -> tuple[Any, Any]:
    assert c.groups is not None
    (entries, rows, cols), ends = piece, inputs[c.groups.ends]
    owners, found = group_of_rows(ends, rows), []
    for group in np.unique(owners):
        own = rows[owners == group]
        if group == len(ends):
            found.append((f64.array(np.zeros((1, len(own), len(cols)))),) * 2)
        else:
            found.append(_Piece(c, f64, inputs, (entries, own, cols), {c.groups.axis: group}).result())
    values, errors = zip(*found, strict=True)
    return f64.xp.concatenate(values, 1), f64.xp.concatenate(errors, 1)


class _Piece:
    """Its arrays have an axis for each of the formula's, the summed ones last, of length 1 where they repeat.

    It computes the least box that holds the piece's groups.
    """

    def __init__(
        self,
        c: Contraction,
        f64: Float64,
        inputs: Mapping[str, Any],
        piece: Piece,
        fixed: Mapping[str, Any] = {},
    ) -> None:
        self.c, self.f64, self.inputs = c, f64, inputs
        out, self.summed = axes_of(c.formula.out), [axis for dim in c.summed for axis in dim]
        leading = np.unravel_index(piece[0], [int(c.extents[axis]) for axis in out[:-2]] or [1])
        taken, self.groups = zip(*(np.unique(each, return_inverse=True) for each in leading), strict=True)
        self.shape = tuple(map(len, (*taken, *piece[1:])))
        mesh = np.ix_(*taken, *piece[1:], *(np.arange(int(c.extents[axis])) for axis in self.summed))
        self.one = np.zeros((1,) * len(mesh), np.intp)
        self.at = dict.fromkeys(c.extents, self.one) | {axis: self.one + n for axis, n in fixed.items()}
        self.at |= zip([*out, *self.summed][::-1], mesh[::-1], strict=False)
        self.terms = int(c.extent(*c.summed))

    @property
    def gathered(self) -> int:
        shapes = ([self.at[axis].shape for axis in axes_of(f.whole)] for side in self.c.factors for f in side)
        return sum(math.prod(np.broadcast_shapes(*each)) for each in shapes)

    def result(self) -> tuple[Any, Any]:
        c, zeros = self.c, self.f64.array(np.zeros(self.shape))
        with np.errstate(all="ignore"):
            self.sums = [self._sum(*pair) for pair in c.products]
            value, error = (
                (x.reshape(x.shape[: zeros.ndim]) + zeros)[self.groups] for x in self._with_error(c.result)
            )
        if bits(c.out.dtype) == 8:  # these saturate
            largest = float(float_info(c.out.dtype).max)
            value = value.clip(-largest, largest)
        return value, error * (c.out.dtype != "i32")

    def _read(self, read: Read) -> Any:
        array, given = self.c.arrays[read.tensor], self.inputs[read.tensor]
        wanted = [self.one + at.at(self.at) for at in read.subscripts]
        index = [at.clip(0, int(extent) - 1) for at, extent in zip(wanted, array.shape, strict=True)]
        values = given[(*index[:-1], index[-1] // array.packing)]
        if array.packing > 1:
            values = values.view(np.uint8) >> (index[-1] % 2 * 4).astype(np.uint8) & np.uint8(15)
        if values.itemsize == 1 and (array.as_bytes or array.dtype == "e8m0"):
            values = values.view(numpy_dtype(array.dtype))
        found = self.f64.array(values)
        for at, clipped in zip(wanted, index, strict=True):
            if (at != clipped).any():
                found = self.f64.xp.where(self.f64.array(at == clipped) > 0, found, 0.0)
        return found

    def _value(self, node: Node) -> Any:
        match node:
            case Number(value):
                return self.f64.array(self.one + float(value))
            case Argument(name):
                return self.f64.array(self.one + float(np.float32(self.inputs[name])))
            case Read():
                return self._read(node)
            case Accumulated(number):
                return self.sums[number][0]
            case Call(function, args):
                return _FUNCTIONS[function](self.f64, *map(self._value, args))

    def _sum(self, left: Factor, right: Factor) -> tuple[Any, Any]:
        rank = len(self.shape)
        depth = self.f64.array(np.ones([1] * rank + [int(self.c.extents[axis]) for axis in self.summed]))
        a, b = (self._value(factor.whole) for factor in (left, right))
        a, b = (x if x.shape[rank:] == depth.shape[rank:] else x * depth for x in (a, b))
        a, b = (x.reshape(*x.shape[:rank], self.terms) for x in (a, b))
        share, deep = self._sum_error(left, right), (..., *[None] * len(self.summed))
        drift = abs(a.sum(-1) * b.sum(-1)) / self.terms
        error = self.f64.xp.sqrt(self._dot(a * a, b * b)) * share.spread + drift * share.drift
        if self.c.acc_dtype == "f16":  # below its normal numbers, each instruction rounds to a fixed step
            error = error + float(float_info("f16").smallest_subnormal) / 2 * math.sqrt(-(-self.terms // 8))
        return self._dot(a, b)[deep], error[deep]

    def _dot(self, a: Any, b: Any) -> Any:
        """Over the last axis, as one batched product of matrices."""
        letters = string.ascii_uppercase[: len(self.shape)]
        lengths = {letter: (a.shape[at], b.shape[at]) for at, letter in enumerate(letters)}
        rows = "".join(axis for axis, (x, y) in lengths.items() if x > y)
        cols = "".join(axis for axis, (x, y) in lengths.items() if x < y)
        both = "".join(axis for axis in lengths if axis not in rows + cols)
        einsum, count = self.f64.xp.einsum, math.prod(lengths[axis][0] for axis in both)
        a, b = (einsum(f"{letters}k->{both}{rows}{cols}k", x).reshape(count, -1, self.terms) for x in (a, b))
        result = (a @ b.swapaxes(1, 2)).reshape([max(lengths[axis]) for axis in both + rows + cols])
        return einsum(f"{both}{rows}{cols}->{letters}", result)

    def _sum_error(self, *factors: Factor) -> SumError:
        c = self.c
        if c.multiplied_dtype == "i8" and c.out.dtype != "i32":
            return SumError(F32_TOLERANCE, F32_TOLERANCE)
        share = sum_error(c.multiplied_dtype, c.acc_dtype, self.terms, c.promotes)
        rounded = sum(not self._is_exact(factor.value) for factor in factors)
        extra = rounded * max(roundoff(c.multiplied_dtype), _APPROXIMATION) if rounded else 0.0
        return SumError(share.spread + extra, share.drift + extra)

    def _is_exact(self, node: Node) -> bool:
        """Whether the multiplied type holds it: an element, perhaps times a power of two."""
        match node:
            case Call("mul", (Read(a), Read(b))):
                return "e8m0" in (self.c.arrays[a].dtype, self.c.arrays[b].dtype)
        return isinstance(node, Read | Number)

    def _with_error(self, node: Node) -> tuple[Any, Any]:
        if isinstance(node, Accumulated):
            return self.sums[node.number]
        if not isinstance(node, Call):
            value = self._value(node)
            return value, abs(value) * roundoff("f32")
        xp, function = self.f64.xp, node.function
        (x, e), *others = args = [self._with_error(arg) for arg in node.args]
        y, f = others[0] if others else (x, e)
        value = _FUNCTIONS[function](self.f64, *(value for value, _ in args))
        if function in ("add", "sub"):
            error = e + f
        elif function == "mul":
            error = e * abs(y) + f * abs(x) + e * f
        elif function == "div":
            error = (e + abs(value) * f) / abs(y)
        elif function in _STEEPEST:
            error = e * _STEEPEST[function] + _APPROXIMATION * xp.minimum(abs(x), abs(value) + 1)
        elif function == "exp":
            error = value * (xp.expm1(e + _APPROXIMATION * (1 + abs(x))))
        elif function == "log":
            error = e / abs(x) + _APPROXIMATION * (1 + abs(value))
        elif function == "sqrt":
            error = xp.sqrt(x + e) - value
        elif function == "rsqrt":
            error = value * (e / abs(x) / 2 + _APPROXIMATION)
        else:
            error = xp.maximum(e, f)
        return value, error + abs(value) * roundoff("f32")
