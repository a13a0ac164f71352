"""The one interface through which an operation says what it is."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, TypeVar, cast

import numpy as np

from tileproof.constraints.errors import InputError
from tileproof.constraints.evaluate import evaluate, substitute
from tileproof.constraints.expr import Expr, integer, lift, variables
from tileproof.planner.operations.float64 import NUMPY, Array, Float64, Piece, as_groups, pick
from tileproof.planner.operations.inputs import Distribution, random_array
from tileproof.planner.operations.values import Range, Record
from tileproof.targets.dtypes import numpy_dtype

N = TypeVar("N", int, Expr)


def last_offset(shape: Sequence[N], strides: Sequence[N]) -> N:
    """How many elements an array's last one lies past its first."""
    return cast(N, sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)))


@dataclass(frozen=True, eq=False)
class TensorSpec:
    """An array that a kernel takes, with its axes in the caller's order and its strides in elements."""

    name: str
    dtype: str
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    role: Literal["input", "output"] = "input"
    values: tuple[Expr, Expr] | None = None
    """The least and the greatest element that an input of integers may hold."""

    @staticmethod
    def dense(name: str, dtype: str, *shape: Expr, role: Literal["input", "output"] = "input") -> TensorSpec:
        strides = (math.prod(shape[axis + 1 :], start=lift(1)) for axis in range(len(shape)))
        return TensorSpec(name, dtype, shape, tuple(strides), role)

    @property
    def last_offset(self) -> Expr:
        return lift(last_offset(self.shape, self.strides))

    def shape_at(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(int(evaluate(extent, sizes)) for extent in self.shape)


@dataclass(frozen=True, eq=False)
class Tiled:
    """The matrix product whose result a schedule cuts into tiles."""

    title: str
    axes: tuple[str, str]
    """Of its rows and columns, as the schedule's `tile_` fields name them."""
    extents: tuple[Expr, Expr]
    dtype: str
    acc_dtype: str = "f32"
    causal: bool = False
    sums: int = 1
    """Of the same tile, each with its own accumulators."""


def size_behind(extent: Expr, length: int, known: Mapping[str, int]) -> dict[str, int]:
    """The value of the one unknown size that makes `extent`, such as k // 2, this long, if there is one."""
    unknown = [size for size in variables(extent).values() if size.name not in known]
    if len(unknown) != 1:
        return {}
    name, domain = unknown[0].name, unknown[0].domain

    def length_at(value: int) -> int:
        return int(evaluate(extent, {**known, name: value}))

    at = bisect.bisect_left(domain, length, key=length_at)
    return {name: domain[at]} if at < len(domain) and length_at(domain[at]) == length else {}


def sizes_behind(lengths: Iterable[tuple[Expr, int]]) -> dict[str, int]:
    """The sizes that give extents these lengths. An extent that is a size speaks before one such as k // 128."""
    pairs, sizes = sorted(lengths, key=lambda pair: pair[0].op != "var"), dict[str, int]()
    while found := next(filter(None, (size_behind(*pair, sizes) for pair in pairs)), None):
        sizes |= found
    return sizes


def _real_array(name: str, given: Any) -> Array:
    if not isinstance(given, np.ndarray) or not np.can_cast(given.dtype, np.float64, "same_kind"):
        shown = given.dtype if isinstance(given, np.ndarray) else type(given).__name__
        raise InputError(f"{name} must be a NumPy array of real numbers, not {shown}")
    return given


class Operation(Record):
    size_names: ClassVar[tuple[str, ...]] = ()
    own_lowering: ClassVar[str | None] = None
    """Set where the operation states its own rules, and so is declared whole and not by flags."""
    if TYPE_CHECKING:

        @property
        def kind(self) -> str:
            """Its name in files and commands. Each class has it as a field."""

    @property
    def arguments(self) -> dict[str, Any]:
        """What its class takes to make it again."""
        return {name: value for name, value in self if name != "kind"}

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    def replace(self, **changes: Any) -> Self:
        """A checked copy with some arguments changed."""
        return type(self)(**{**self.arguments, **changes})

    def at(self, sizes: Mapping[str, int | Range]) -> Self:
        """A copy with these sizes in place of its own."""
        return self.replace(**sizes)

    def narrowed(self, sizes: Mapping[str, int | Range]) -> Self:
        """`at` some sizes of its ranges, in a form whose schedules have the same fields as its own."""
        return self.at(sizes)

    @property
    def given_sizes(self) -> Mapping[str, int | Range]:
        return {name: getattr(self, name) or 1 for name in self.size_names}

    def size(self, name: str) -> Expr:
        """A size as an expression: a variable where it ranges, and 1 where it is left out."""
        value = self.given_sizes[name]
        return (
            integer(name, value.lo, value.hi, value.multiple_of) if isinstance(value, Range) else lift(value)
        )

    @property
    def sizes(self) -> dict[str, Expr]:
        return {name: self.size(name) for name in self.given_sizes}

    @property
    def ranges(self) -> dict[str, Range]:
        return {name: value for name, value in self.given_sizes.items() if isinstance(value, Range)}

    @property
    def open_sizes(self) -> dict[str, int]:
        """Extents of its tensors that no schedule depends on and each call tells, with a value to try."""
        return {}

    @property
    def own_names(self) -> tuple[str, ...]:
        """The sizes and fields that a user named, in whatever case."""
        return ()

    @property
    def tensors(self) -> dict[str, TensorSpec]:
        """The inputs in the order that a kernel takes them, then the outputs. Empty if only a kernel knows."""
        return {}

    @property
    def largest_tensors(self) -> dict[str, TensorSpec]:
        """The same with each open size at its most, since no rule can speak of one."""

        def fixed(axes: tuple[Expr, ...]) -> tuple[Expr, ...]:
            most = {name: size.hi for name, size in variables(*axes).items() if name in self.open_sizes}
            return tuple(substitute(axis, most) for axis in axes) if most else axes

        return {
            name: replace(item, shape=fixed(item.shape), strides=fixed(item.strides))
            for name, item in self.tensors.items()
        }

    @property
    def scalars(self) -> tuple[str, ...]:
        """The f32 numbers that a call gives."""
        return ()

    @property
    def parameters(self) -> tuple[str, ...]:
        """The inputs and scalars, in the order that a call takes them."""
        return (*(name for name, tensor in self.tensors.items() if tensor.role == "input"), *self.scalars)

    @property
    def flops(self) -> Expr:
        """Two for each multiply-add that the result needs."""
        return lift(0)

    @property
    def tiled(self) -> Tiled | None:
        return None

    def draw(
        self, tensor: TensorSpec, shape: tuple[int, ...], rng: np.random.Generator, distribution: Distribution
    ) -> Array:
        """Random contents for one input, of a size at which nothing overflows."""
        if tensor.values is not None:
            least = {name: size.lo for name, size in self.sizes.items()}
            low, high = (evaluate(end, least) for end in tensor.values)
            return np.asarray(rng.integers(low, high, shape, numpy_dtype(tensor.dtype), endpoint=True))
        return random_array(rng, shape, tensor.dtype, distribution)

    def random_inputs(
        self,
        seed: int = 0,
        distribution: Distribution = "normal",
        tensors: Mapping[str, TensorSpec] | None = None,
    ) -> dict[str, Any]:
        """NumPy arrays and scalars for a kernel or for `reference`. A size that ranges takes its least value."""
        rng, least = np.random.default_rng(seed), {name: size.lo for name, size in self.sizes.items()}
        return {
            name: self.draw(tensor, tensor.shape_at(least | self.open_sizes), rng, distribution)
            for name, tensor in (tensors or self.tensors).items()
            if tensor.role == "input"
        } | {name: float(np.float32(rng.uniform(0.5, 1.5))) for name in self.scalars}

    @property
    def has_reference(self) -> bool:
        return type(self).expected is not Operation.expected

    @property
    def shortcut(self) -> str:
        """What, if anything, was asked for that lets sums be much less exact than their type suggests."""
        return ""

    def expected(
        self, f64: Float64, inputs: Mapping[str, Array], output: str, piece: Piece
    ) -> tuple[Any, Any]:
        """A piece of an output in float64, and the error that a right kernel typically has before it rounds.

        The operation's sizes are fixed, and the inputs have its shapes.
        """
        raise InputError(f"{self} has no reference")

    @staticmethod
    def expected_from(whole: Array, f64: Float64, piece: Piece, share: float) -> tuple[Any, Any]:
        """`expected`, out of a whole output that may be off by this share of its root mean square."""
        values = f64.array(pick(as_groups(whole), *piece))
        return values, f64.xp.ones_like(values) * share * float(np.sqrt(np.mean(np.square(whole))))

    def reference(self, *inputs: Any, **named: Any) -> Any:
        """What a kernel should give for these NumPy arrays, in float64."""
        wanted = {name: tensor for name, tensor in self.tensors.items() if tensor.role == "input"}
        names = self.parameters
        if len(inputs) > len(names) or sorted([*names[: len(inputs)], *named]) != sorted(names):
            raise InputError(f"the reference of {self} takes {', '.join(names) or 'no arrays'}")
        arrays = dict(zip(names, inputs, strict=False)) | named
        arrays |= {name: _real_array(name, arrays[name]) for name in wanted}
        for name in self.scalars:
            if not isinstance(arrays[name], Real):
                raise InputError(f"{name} must be a number, not {type(arrays[name]).__name__}")
        sizes = sizes_behind(
            pair for name in wanted for pair in zip(wanted[name].shape, arrays[name].shape, strict=False)
        )
        op = self.at({name: size for name, size in sizes.items() if name not in self.open_sizes})
        for name, tensor in wanted.items():
            if op.ranges or arrays[name].shape != op.tensors[name].shape_at(op.open_sizes | sizes):
                shape = ", ".join(str(self.ranges.get(str(extent), extent)) for extent in tensor.shape)
                raise InputError(f"{name} has shape {arrays[name].shape}, but {self} takes ({shape})")
        results = []
        for name, tensor in op.tensors.items():
            if tensor.role == "output":
                result = np.empty(tensor.shape_at(sizes))
                groups, rows, cols = map(np.arange, as_groups(result).shape)
                with np.errstate(all="ignore"):
                    as_groups(result)[...] = op.expected(NUMPY, arrays, name, (groups, rows, cols))[0]
                results.append(result)
        return results[0] if len(results) == 1 else tuple(results)

    def _default(self, name: str, value: object) -> None:
        if not getattr(self, name):
            object.__setattr__(self, name, value)

    def _bound(self, limit: int, what: str, *factors: Expr) -> None:
        largest = math.prod(factor.hi for factor in factors)
        if largest > limit:
            raise InputError(f"{what} is {largest:,}, past the limit of 2^{limit.bit_length() - 1}")
