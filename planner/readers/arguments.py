"""What stands for a kernel's arguments while it is read: sizes, and tensors that have no data."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tileproof.constraints.errors import InputError
from tileproof.constraints.expr import Expr, all_of, integer, lift, maximum, select
from tileproof.constraints.parse import parse
from tileproof.planner.operations import Range
from tileproof.planner.operations.base import last_offset
from tileproof.targets import dtypes

# Types that other people's kernels take and ours do not: name, bytes, other spellings.
_OTHER_TYPES = (
    ("bool", 1, "i1", "int1", "u1"),
    ("i16", 2, "int16", "s16", "short"),
    ("u16", 2, "uint16"),
    ("i64", 8, "int64", "s64", "long"),
    ("u64", 8, "uint64"),
    ("f64", 8, "float64", "fp64", "double"),
)
_SPELLINGS = {spelling: name for name, _, *others in _OTHER_TYPES for spelling in (name, *others)}
_BYTES = {name: size for name, size, *_ in _OTHER_TYPES}


def read_sizes(sizes: Mapping[str, int | Range] | None) -> dict[str, Expr]:
    """The `sizes=` of a call: a constant for each number, and a variable for each range."""
    if sizes is not None and not isinstance(sizes, Mapping):
        raise InputError(f"sizes maps names to numbers or ranges, and cannot be {type(sizes).__name__}")
    read = {}
    for name, size in (sizes or {}).items():
        if not (isinstance(name, str) and name.isidentifier()):
            raise InputError(f"{name!r} cannot name a size")
        if isinstance(size, Range):
            variable = integer(name, size.lo, size.hi, size.multiple_of)
            read[name] = variable if variable.lo < variable.hi else lift(variable.lo)
        elif isinstance(size, bool) or not hasattr(size, "__index__") or not 0 <= int(size) < 2**62:
            raise InputError(f"the size {name} must be a Range or a whole number below 2^62, not {size!r}")
        else:
            read[name] = lift(size)
    return read


def read_size(value: Any, sizes: Mapping[str, Expr]) -> Expr:
    """A number, a formula over `sizes` as text, or a traced size, as an expression."""
    if isinstance(value, str):
        return parse(value, sizes, "int").expr
    traced = getattr(value, "expr", value)
    if isinstance(traced, Expr) and traced.sort == "int":
        return traced
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise InputError(f"a size is a whole number or a formula as text, not {value!r}")
    return lift(value)


def read_values(values: Any, sizes: Mapping[str, Expr]) -> tuple[Expr, Expr]:
    """The least and the greatest value of an index tensor."""
    ends = (values.lo, values.hi) if isinstance(values, Range) else values
    if not isinstance(ends, tuple | list) or len(ends) != 2:
        raise InputError(f"values takes the least and the greatest value, not {values!r}")
    least, greatest = (read_size(end, sizes) for end in ends)
    if least.lo > greatest.hi:
        raise InputError(f"values={values!r} is empty")
    return least, greatest


@dataclass(frozen=True, eq=False)
class Memory:
    """A tensor's place in memory, over the sizes. Strides and offsets count elements."""

    dtype: str
    itemsize: int
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    values: tuple[Expr, Expr] | None = None
    distinct: bool = False

    @property
    def bounds(self) -> tuple[int, int] | None:
        """Of its type, if that is one of integers."""
        half = 1 << (8 * self.itemsize - 1)
        return {"i": (-half, half - 1), "u": (0, 2 * half - 1)}.get(
            self.dtype[0], (0, 1) if self.dtype == "bool" else None
        )

    @property
    def is_dense(self) -> bool:
        """Whether it is evidently dense and row-major."""
        return all(map(operator.is_, self.strides, row_major(self.shape)))

    @property
    def span(self) -> Expr:
        """The elements from the first to the last, with any gaps between them."""
        if self.is_dense:
            return math.prod(self.shape, start=lift(1))
        last = last_offset(self.shape, self.strides)
        return select(all_of(*(extent >= 1 for extent in self.shape)), maximum(last, 0) + 1, 0)


def row_major(shape: Sequence[Any]) -> tuple[Any, ...]:
    """The strides of a dense tensor."""
    one = lift(1) if shape and isinstance(shape[0], Expr) else 1
    return tuple(math.prod(shape[axis + 1 :], start=one) for axis in range(len(shape)))


@dataclass(frozen=True, eq=False)
class Tensor:
    """Stands for a tensor argument. It is dense and row-major unless `strides`, in elements, says otherwise.

    A size is a number, or a formula over the sizes as text. `values` bounds the elements of an index tensor,
    both ends included, and may use the sizes too. `distinct` says that no two of its elements are equal.
    """

    dtype: Any
    shape: Sequence[Any]
    strides: Sequence[Any] | None = None
    values: Any = None
    distinct: bool = False
    itemsize: int = field(init=False, repr=False)

    def __post_init__(self) -> None:
        spelling = str(getattr(self.dtype, "__name__", self.dtype)).strip().lower().rpartition(".")[2]
        dtype = _SPELLINGS.get(spelling) or dtypes.canonical_dtype(self.dtype)
        if dtype not in _BYTES and dtypes.bits(dtype) < 8:
            raise InputError(f"{dtype} elements are smaller than a byte; give the packed tensor as u8")
        shape = _as_tuple(self.shape)
        strides = None if self.strides is None else _as_tuple(self.strides)
        if strides is not None and len(strides) != len(shape):
            raise InputError(f"a tensor of {len(shape)} dimensions cannot have {len(strides)} strides")
        if (self.values is not None or self.distinct) and dtype[0] not in "iu":
            raise InputError(f"values and distinct describe a tensor of integers, not one of {dtype}")
        itemsize = _BYTES.get(dtype) or dtypes.itemsize(dtype)
        for name, value in {"dtype": dtype, "shape": shape, "strides": strides, "itemsize": itemsize}.items():
            object.__setattr__(self, name, value)

    def memory(self, sizes: Mapping[str, Expr]) -> Memory:
        shape = tuple(read_size(extent, sizes) for extent in self.shape)
        strides = (
            row_major(shape) if self.strides is None else tuple(read_size(s, sizes) for s in self.strides)
        )
        if any(size.hi < 0 for size in (*shape, *strides)):
            raise InputError(f"a tensor's shape and strides cannot be negative: {self}")
        values = None if self.values is None else read_values(self.values, sizes)
        return Memory(self.dtype, self.itemsize, shape, strides, values, bool(self.distinct))


def _as_tuple(sizes: Any) -> tuple[Any, ...]:
    return tuple(sizes) if isinstance(sizes, tuple | list) else (sizes,)
