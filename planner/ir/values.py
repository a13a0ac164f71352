"""The data that a thread computes with. Indices and guards are `Expr`s; `Index` makes one of a value."""

from __future__ import annotations

import itertools
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Literal, NoReturn, TypeAlias, cast

from tileproof.constraints.errors import InputError, Undecided, unknown_name
from tileproof.constraints.expr import Expr, ExprLike, lift
from tileproof.planner.ir.effects import WARP, Collective, Effects, Limit, RegisterUse
from tileproof.planner.ir.memory import Registers, integer_range
from tileproof.targets.dtypes import bits, canonical_dtype

Function: TypeAlias = Literal[
    "add", "sub", "mul", "div", "min", "max", "neg", "abs",
    "fma", "max_nan", "min_nan", "sqrt", "tanh", "exp2", "log2", "rcp", "rsqrt",
    "fma_f16x2", "fma_bf16x2", "rem", "shl", "shr", "and", "or", "xor", "not",
    "eq", "ne", "lt", "le", "select",
]  # fmt: skip
ValueLike: TypeAlias = "Value | Expr | float"

INTEGERS = ("i32", "u32")
NUMBERS = ("f32", *INTEGERS)
COMPARISONS = ("eq", "ne", "lt", "le")
NARROW_FLOATS = ("f16", "bf16", "tf32", "e4m3", "e5m2")

SIGNATURES: dict[str, tuple[int, tuple[str, ...]]] = {
    **dict.fromkeys(("add", "sub", "mul", "div", "min", "max", *COMPARISONS), (2, NUMBERS)),
    **dict.fromkeys(("neg", "abs"), (1, ("f32", "i32"))),
    "fma": (3, ("f32",)),
    **dict.fromkeys(("fma_f16x2", "fma_bf16x2"), (3, ("u32",))),
    **dict.fromkeys(("max_nan", "min_nan"), (2, ("f32",))),
    **dict.fromkeys(("sqrt", "tanh", "exp2", "log2", "rcp", "rsqrt"), (1, ("f32",))),
    **dict.fromkeys(("rem", "shl", "shr"), (2, INTEGERS)),
    **dict.fromkeys(("and", "or", "xor"), (2, (*INTEGERS, "bool"))),
    "not": (1, (*INTEGERS, "bool")),
}
"""How many arguments each function takes, and of which types. `choose` makes a "select"."""

now = itertools.count().__next__
"""Orders the making of values and statements, so that a builder can tell where a value was written."""


def _operator(function: Function, reflected: bool = False) -> Callable[[Value, ValueLike], Value]:
    return lambda a, b: apply(function, b, a) if reflected else apply(function, a, b)


@dataclass(frozen=True, eq=False)
class Value:
    """A new kind declares its `effects` and joins `AnyValue`. A comparison's `dtype` is "bool"."""

    dtype: str
    born: int = field(default_factory=now, kw_only=True, repr=False)

    @property
    @abstractmethod
    def effects(self) -> Effects:
        """Its own, with those of all that it is computed from."""
        raise Undecided(f"{type(self).__name__} does not declare its effects")

    @cached_property
    def parts(self) -> tuple[Value, ...]:
        """The values that it is computed from directly."""
        held = (getattr(self, each.name) for each in fields(self))
        items = (item for part in held for item in (part if isinstance(part, tuple) else (part,)))
        return tuple(item for item in items if isinstance(item, Value))

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __mod__, __rmod__ = _operator("rem"), _operator("rem", True)
    __lshift__, __rlshift__ = _operator("shl"), _operator("shl", True)
    __rshift__, __rrshift__ = _operator("shr"), _operator("shr", True)
    __and__, __rand__ = _operator("and"), _operator("and", True)
    __or__, __ror__ = _operator("or"), _operator("or", True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", True)
    __le__, __ge__ = _operator("le"), _operator("le", True)
    __eq__, __ne__ = _operator("eq"), _operator("ne")  # type: ignore[assignment]
    __hash__ = object.__hash__
    __array_ufunc__ = None  # so that a NumPy number on the left defers to the reflected operator

    def __neg__(self) -> Value:
        return apply("neg", self)

    def __invert__(self) -> Value:
        return apply("not", self)

    def __bool__(self) -> NoReturn:
        raise TypeError("a value has no truth in Python; branch with k.when(), and combine with &, | and ~")

    def __index__(self) -> NoReturn:
        raise InputError("a value is data: make an index of it with k.index(value), or write it on the left")

    def to(self, dtype: str) -> Value:
        dtype = canonical_dtype(dtype)
        if dtype == self.dtype:
            return self
        direct = "f32" in (dtype, self.dtype) or (integer_range(dtype) and integer_range(self.dtype))
        return Convert(dtype, self if direct else self.to("f32"))


@dataclass(frozen=True, eq=False)
class Element(Value):
    """Element `index` of the array's bits read as `dtype`: its own type, or another view such as u32."""

    registers: Registers
    index: Expr

    def use(self, writes: bool) -> RegisterUse:
        return RegisterUse(self.registers, self.index, bits(self.dtype), 1, writes)

    @cached_property
    def effects(self) -> Effects:
        return Effects(registers=(self.use(writes=False),))


@dataclass(frozen=True, eq=False)
class Number(Value):
    """A constant of type f32, i32 or u32."""

    value: float

    effects = Effects()

    def __post_init__(self) -> None:
        if self.dtype not in NUMBERS:
            raise InputError(f"a constant is f32, i32 or u32, not {self.dtype}; convert it with .to()")
        try:
            float(self.value)
        except (TypeError, ValueError, OverflowError):
            raise InputError(f"{self.value!r:.40} is not a value of {self.dtype}") from None
        if self.dtype != "f32" and not (-(2**31) <= self.value < 2**32 and self.value == int(self.value)):
            raise InputError(f"{self.value} is not a value of {self.dtype}")


@dataclass(frozen=True, eq=False)
class FromIndex(Value):
    """The low 32 bits of an index as i32 or u32, or a condition as bool."""

    index: Expr

    effects = Effects()


@dataclass(frozen=True, eq=False)
class Scalar(Value):
    """An f32 that the call gives."""

    name: str

    effects = Effects()


@dataclass(frozen=True, eq=False)
class Apply(Value):
    """docs/builder.md says what each function gives."""

    function: Function
    args: tuple[Value, ...]

    @cached_property
    def effects(self) -> Effects:
        return _joined(
            *(arg.effects for arg in self.args), Effects(since=80 * (self.function == "fma_bf16x2"))
        )


@dataclass(frozen=True, eq=False)
class Convert(Value):
    """From any type to f32, from f32 to a narrower float, i32 or u32, or between integers.

    Floats round to nearest (ties away from zero for tf32, else to even), and those of 8 bits saturate.
    An f32 becomes an integer towards zero, saturating, with 0 for NaN. An integer keeps its low bits.
    """

    source: Value

    def __post_init__(self) -> None:
        between_integers = integer_range(self.dtype) and integer_range(self.source.dtype)
        narrowed = self.source.dtype == "f32" and self.dtype in (*NARROW_FLOATS, *INTEGERS)
        if not (self.dtype == "f32" or between_integers or narrowed):
            raise InputError(f"there is no conversion from {self.source.dtype} to {self.dtype}")

    @cached_property
    def effects(self) -> Effects:
        return _joined(self.source.effects, _converting(self.dtype))


@dataclass(frozen=True, eq=False)
class Pack(Value):
    """A u32 of f32 `sources` converted to `element_dtype`, the first in the low bits."""

    element_dtype: str
    sources: tuple[Value, ...]

    def __post_init__(self) -> None:
        if self.element_dtype not in ("f32", *NARROW_FLOATS):
            raise InputError(f"f32 packs into {', '.join(NARROW_FLOATS)}, not {self.element_dtype}")
        room = 32 // bits(self.element_dtype)
        if not 1 <= len(self.sources) <= room:
            raise InputError(f"a word holds {room} of {self.element_dtype}, not {len(self.sources)}")

    @cached_property
    def effects(self) -> Effects:
        return _joined(*(source.effects for source in self.sources), _converting(self.element_dtype))


@dataclass(frozen=True, eq=False)
class Choose(Value):
    condition: Expr
    if_true: Value
    if_false: Value

    @cached_property
    def effects(self) -> Effects:
        return _joined(_where(self.condition, self.if_true), _where(~self.condition, self.if_false))


@dataclass(frozen=True, eq=False)
class Shuffle(Value):
    """`source` as computed by lane `lane ^ amount`, `amount`, `lane - amount` or `lane + amount`.

    The whole warp must evaluate it. A lane that would look past the warp's end keeps its own.
    """

    source: Value
    amount: Expr
    mode: Literal["xor", "idx", "up", "down"] = "xor"

    def __post_init__(self) -> None:
        if self.dtype == "bool":
            raise InputError("a condition cannot be shuffled; convert it with .to('i32')")

    @cached_property
    def effects(self) -> Effects:
        limit = Limit("the lane, mask or distance of a shuffle", self.amount, range(WARP))
        return _joined(
            self.source.effects, Effects(collectives=(Collective("a shuffle", WARP),), limits=(limit,))
        )


AnyValue: TypeAlias = Element | Number | FromIndex | Scalar | Apply | Convert | Pack | Choose | Shuffle


def known(value: Value) -> AnyValue:
    """For an exhaustive match. A well-formed program has no other kinds."""
    return cast(AnyValue, value)


def all_parts(value: Value) -> Iterator[Value]:
    """The value and all that it is computed from, each once, and each after its own parts."""
    seen, pending = set(), [(value, False)]
    while pending:
        item, ready = pending.pop()
        if ready:
            yield item
        elif item not in seen:
            seen.add(item)
            pending += [(item, True), *((part, False) for part in item.parts[::-1])]


def _joined(*parts: Effects) -> Effects:
    return Effects(
        registers=tuple(dict.fromkeys(use for part in parts for use in part.registers)),
        collectives=tuple(dict.fromkeys(each for part in parts for each in part.collectives)),
        limits=tuple(dict.fromkeys(each for part in parts for each in part.limits)),
        since=max(part.since for part in parts),
    )


def _converting(dtype: str) -> Effects:
    return Effects(since={"bf16": 80, "tf32": 80, "e4m3": 89, "e5m2": 89}.get(dtype, 0))


def _where(condition: Expr, value: Value) -> Effects:
    """Of a value that is only wanted where `condition` holds. Every lane runs a shuffle, wanted or not."""
    effects = value.effects
    if effects.collectives:
        return effects
    uses = (replace(use, condition=condition & use.condition) for use in effects.registers)
    return replace(effects, registers=tuple(uses))


def as_value(given: ValueLike, dtype: str) -> Value:
    """A number or an index as a value of `dtype`. A value is left as it is, and a condition stays one."""
    if isinstance(given, Value):
        return given
    if not isinstance(given, Expr):
        return FromIndex(dtype, lift(bool(given))) if dtype == "bool" else Number(dtype, given)
    if given.sort == "bool":
        return FromIndex("bool", given)
    return FromIndex(dtype, given) if dtype in INTEGERS else FromIndex("i32", given).to(dtype)


def _same_type(*args: ValueLike) -> tuple[Value, ...]:
    indices = any(isinstance(arg, Expr) for arg in args) and not any(isinstance(arg, float) for arg in args)
    dtype = next((arg.dtype for arg in args if isinstance(arg, Value)), "i32" if indices else "f32")
    values = tuple(as_value(arg, dtype) for arg in args)
    if len(dtypes := {value.dtype for value in values}) > 1:
        raise InputError(f"cannot mix {' and '.join(sorted(dtypes))}; convert with .to()")
    return values


def apply(function: Function, *args: ValueLike) -> Value:
    if function not in SIGNATURES:
        raise unknown_name("function", function, SIGNATURES)
    count, dtypes = SIGNATURES[function]
    if len(args) != count:
        raise InputError(f"{function} takes {count} arguments, not {len(args)}")
    values = _same_type(*args)
    if values[0].dtype not in dtypes:
        raise InputError(f"{function} takes {' or '.join(dtypes)}, not {values[0].dtype}; convert with .to()")
    return Apply("bool" if function in COMPARISONS else values[0].dtype, function, values)


def check_condition(condition: Any) -> None:
    if (condition.dtype if isinstance(condition, Value) else lift(condition).sort) != "bool":
        raise InputError("a condition is needed here, and not a number; compare it, as in x != 0")


def choose(condition: Value | Expr | bool, if_true: ValueLike, if_false: ValueLike) -> Value:
    check_condition(condition)
    a, b = _same_type(if_true, if_false)
    if isinstance(condition, Value):
        return Apply(a.dtype, "select", (condition, a, b))
    test = lift(condition)
    return (a if test.payload else b) if test.is_const else Choose(a.dtype, test, a, b)


def pack(element_dtype: str, *sources: ValueLike) -> Value:
    return Pack("u32", element_dtype, tuple(as_value(source, "f32").to("f32") for source in sources))


def _shuffle(mode: Literal["xor", "idx", "up", "down"], source: ValueLike, amount: ExprLike) -> Value:
    (value,) = _same_type(source)
    return Shuffle(value.dtype, value, lift(amount), mode)


def shuffle(source: ValueLike, lane_mask: ExprLike) -> Value:
    return _shuffle("xor", source, lane_mask)


def shuffle_idx(source: ValueLike, lane: ExprLike) -> Value:
    return _shuffle("idx", source, lane)


def shuffle_up(source: ValueLike, delta: ExprLike) -> Value:
    return _shuffle("up", source, delta)


def shuffle_down(source: ValueLike, delta: ExprLike) -> Value:
    return _shuffle("down", source, delta)
