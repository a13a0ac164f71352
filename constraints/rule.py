"""A rule is a value: an id, a kind, a sentence and an expression."""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from tileproof.constraints.evaluate import Evaluator
from tileproof.constraints.expr import Expr, ExprLike, implies, lift, select

# hardware: never relaxed. lowering: true of one code generator. requirement: the user's.
# preference: `plan` keeps it where it can, `check` only warns.
# pruning: `plan` looks here first, and beyond only for a cheaper schedule. Never part of a verdict.
Kind: TypeAlias = Literal["hardware", "lowering", "requirement", "preference", "pruning"]


@dataclass(frozen=True, eq=False)
class Part:
    """One line in the breakdown of what a limit needs, such as `A  4 stages x 128 x 64 x 2 B`.

    `formula` is a format string with one `{}` for each of `terms`. A part of amount zero is not shown.
    """

    label: str
    amount: Expr
    formula: str = ""
    terms: tuple[Expr, ...] = ()


@dataclass(frozen=True, eq=False)
class Rule:
    id: str
    kind: Kind
    sentence: str
    holds: Expr
    needed: Expr | None = None
    available: Expr | None = None
    unit: str = ""
    parts: tuple[Part, ...] = ()
    detail: Callable[[Evaluator], str] | None = None
    """Words for one violation, such as the element that two layouts hold in different lanes."""
    implied_by: tuple[str, ...] = ()
    """Rules that this one cannot be broken without. It stays because it names the cause better."""
    definition: bool = False
    """It only fixes what a field means, so no kernel corresponds to breaking it."""
    yields: Callable[[Container[str]], bool] = lambda required: False
    """Whether `plan` gives this preference up wherever it costs time, given the fields that requirements name."""

    def when(self, condition: ExprLike) -> Rule:
        """The same rule, binding only where `condition` holds."""
        needed = None if self.needed is None else select(condition, self.needed, 0)
        return replace(self, holds=implies(condition, self.holds), needed=needed)

    def yielding(self, when: Callable[[Container[str]], bool] = lambda required: True) -> Rule:
        return replace(self, yields=when)

    def implied(self, *by: str) -> Rule:
        return replace(self, implied_by=by)

    def map(self, change: Callable[[Expr], Expr]) -> Rule:
        """The same rule with `change` applied to each of its expressions."""
        return replace(
            self,
            holds=change(self.holds),
            needed=None if self.needed is None else change(self.needed),
            available=None if self.available is None else change(self.available),
            parts=tuple(
                replace(part, amount=change(part.amount), terms=tuple(map(change, part.terms)))
                for part in self.parts
            ),
        )


def limit(
    id: str,
    kind: Kind,
    sentence: str,
    needed: ExprLike,
    available: ExprLike,
    unit: str,
    parts: tuple[Part, ...] = (),
) -> Rule:
    """The rule `needed <= available`, which an explanation reports with both figures."""
    return Rule(id, kind, sentence, lift(needed) <= available, lift(needed), lift(available), unit, parts)


def pruning(id: str, sentence: str, holds: ExprLike) -> Rule:
    return Rule(id, "pruning", sentence, lift(holds))


def either(condition: Expr, if_true: Rule, if_false: Rule) -> Rule:
    """One rule, with the id and the sentence of `if_true`, which reads as one or the other."""

    def detail(value: Evaluator) -> str:
        words = (if_true if value(condition) else if_false).detail
        return words(value) if words else ""

    return replace(if_true, holds=select(condition, if_true.holds, if_false.holds), detail=detail)
