"""What every lowering declares its fields with."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tileproof.constraints.expr import (
    Expr,
    ExprLike,
    Scalar,
    ceil_div,
    choice,
    implies,
    integer,
    lift,
    table,
)
from tileproof.constraints.formulation import Field
from tileproof.constraints.rule import Rule
from tileproof.planner.ir.program import WARP
from tileproof.targets.dtypes import bits
from tileproof.targets.instruction import Instruction
from tileproof.targets.target import Feature, Target

NO_INSTRUCTION = "none"
SWAPPED = "_swapped"
"""After a wgmma's name: it takes B as its left operand, so its 64 rows lie along n and its width along m."""


def with_swapped(offered: Mapping[str, Instruction]) -> dict[str, Instruction]:
    return {**offered, **{name + SWAPPED: item for name, item in offered.items() if item.family == "wgmma"}}


class Fields:
    """Collects a model's fields in the order that a schedule lists them, which also breaks the solver's ties.

    Each call gives the field's variable, or its value if a `schedule` is given.
    """

    def __init__(self, schedule: Mapping[str, Scalar] | None = None) -> None:
        self.all: dict[str, Field] = {}
        self._schedule = schedule

    def number(
        self, name: str, lo: int, hi: int, search: Iterable[int], meaning: str, shapes_kernel: bool = True
    ) -> Expr:
        return self._add(Field(integer(name, lo, hi), tuple(search), meaning, shapes_kernel))

    def one_of(
        self,
        name: str,
        values: Sequence[Scalar],
        meaning: str,
        search: Iterable[Scalar] | None = None,
        shapes_kernel: bool = True,
    ) -> Expr:
        searched = tuple(values if search is None else search)
        return self._add(Field(choice(name, values), searched, meaning, shapes_kernel))

    def _add(self, item: Field) -> Expr:
        self.all[item.var.name] = item
        return item.var if self._schedule is None else lift(self._schedule[item.var.name])


def known(expr: Expr) -> Any:
    """The value of an expression of the fields alone, once they have a schedule's values."""
    if not expr.is_const:
        raise TypeError(f"{expr} is not fixed by the schedule")
    return expr.payload


@dataclass(frozen=True, eq=False)
class InstructionChoice:
    """An instruction field, and the properties of whichever instruction it takes."""

    var: Expr
    offered: Mapping[str, Instruction]

    def _property(self, name: str, without: Scalar = 1) -> Expr:
        values = {key: getattr(instruction, name) for key, instruction in self.offered.items()}
        return table(self.var, values or {NO_INSTRUCTION: without})

    @property
    def chosen(self) -> Instruction:
        return self.offered[known(self.var)]

    @property
    def swapped(self) -> Expr:
        flags = {name: int(name.endswith(SWAPPED)) for name in self.offered or (NO_INSTRUCTION,)}
        return table(self.var, flags) == 1

    @property
    def shape(self) -> tuple[Expr, Expr, Expr]:
        """Along the tile's m, n and k."""
        shapes = {
            name: (item.n, item.m, item.k) if name.endswith(SWAPPED) else (item.m, item.n, item.k)
            for name, item in self.offered.items()
        } or {NO_INSTRUCTION: (1, 1, 1)}
        m, n, k = (table(self.var, {name: shape[at] for name, shape in shapes.items()}) for at in range(3))
        return m, n, k

    @property
    def width(self) -> Expr:
        """Its own n, swapped or not."""
        return self._property("n")

    @property
    def lanes(self) -> Expr:
        return self._property("lanes", WARP)

    @property
    def rate_divisor(self) -> Expr:
        return self._property("rate_divisor")

    @property
    def accumulator_words(self) -> Expr:
        words = {name: item.d.registers * bits(item.acc_dtype) // 32 for name, item in self.offered.items()}
        return table(self.var, words or {NO_INSTRUCTION: 1})

    @property
    def family(self) -> Expr:
        return self._property("family", NO_INSTRUCTION)

    def clocks(self, multiply_adds: Expr, target: Target) -> Expr:
        """On one SM, at the data sheet's rate."""
        dtype = next((item.dtype for item in self.offered.values()), "")
        return ceil_div(multiply_adds, target.rates.macs_per_sm_clock.get(dtype, 1)) * self.rate_divisor

    def is_a(self, family: str) -> Expr:
        return self.family == family

    def exists(self, target: Target, dtype: str) -> Rule:
        return Rule(
            "instruction_exists",
            "hardware",
            "The GPU has an instruction for the operands' type.",
            lift(bool(self.offered)),
            detail=lambda _: f"{target.name} ({target.arch}) has none for {dtype}",
        )


def needs_feature(target: Target, feature: Feature, words: str, used: ExprLike) -> Rule:
    return Rule(
        f"has_{feature}",
        "hardware",
        f"If the schedule uses {words}, the GPU supports that.",
        implies(used, target.has(feature)),
        detail=lambda _: f"{target.name} ({target.arch}) does not",
    )
