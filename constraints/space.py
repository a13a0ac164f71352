"""Questions about a model's schedules, answered over the declared domains and for every size that ranges."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import TypeAlias

from tileproof.constraints import engine
from tileproof.constraints.errors import Undecided
from tileproof.constraints.evaluate import Evaluator, Substitution
from tileproof.constraints.expr import FALSE, TRUE, Expr, Scalar, all_of, variables
from tileproof.constraints.formulation import Formulation
from tileproof.constraints.mending import mend
from tileproof.constraints.outcome import Budget, Outcome
from tileproof.constraints.problem import Domains, conjuncts, variables_of

Values: TypeAlias = dict[str, Scalar]

_SPENT = "the solver's budget ran out"
_ROUND_NUMBERS = (0, *(2**bit for bit in range(9)))
_SHORT_DOMAIN = 128
_ROUNDS_OF_MENDING, _UNITS_PER_MENDING = 3, 0.003
_BEFORE_CHECKING = 0.9  # the rest of a budget is for checking a schedule at every size
_FIRST_TRY = 0.1  # units of budget; most questions take under a third of this


class Space:
    """Finds schedules that meet conditions.

    It remembers them, and the conditions that had none, since one answer often settles the next question.
    When the budget runs out before there is an answer, `solve` says "unknown" and the rest raise `Undecided`.
    """

    def __init__(self, model: Formulation, budget: Budget) -> None:
        self.model, self.budget = model, budget
        self.ranging = variables(*model.sizes.values())
        self.points: list[Values] = [{name: size.hi for name, size in self.ranging.items()}]
        """Sizes that stand in for the whole range: the largest, and each that has broken a schedule."""
        self.complete = True
        """False once an answer may be less than the best, for lack of budget."""
        self._at_points = [Substitution(self.points[0])]
        self._variables: dict[Expr, frozenset[str]] = {}
        self._usual = {name: (item.search or item.var.domain)[0] for name, item in model.fields.items()}
        lowest = {name: item.var.lo for name, item in model.fields.items() if item.var.sort == "int"}
        self._known = [self._usual, {**self._usual, **lowest}]
        self._impossible: list[frozenset[Expr]] = []

    @cached_property
    def _options(self) -> Domains:
        """The values worth a quick try: all of a short domain, or else the searched and the round ones."""
        options = {}
        for name, item in self.model.fields.items():
            domain = item.var.domain
            others = [n for n in _ROUND_NUMBERS if n in domain] if domain[_SHORT_DOMAIN:] else domain
            options[name] = tuple(dict.fromkeys((*item.search, *others)))
        return options

    @contextmanager
    def spending(self, share: float) -> Iterator[None]:
        """Limits a step to a share of what is left, so that a hard one cannot starve the rest."""
        whole = self.budget
        self.budget = whole.part(whole.remaining * share)
        try:
            yield
        finally:
            self.budget = whole

    def names_in(self, expr: Expr) -> frozenset[str]:
        if expr not in self._variables:
            self._variables[expr] = frozenset(variables(expr))
        return self._variables[expr]

    def at_points(self, expr: Expr) -> list[Expr]:
        return [at(expr) for at in self._at_points] if self.ranging else [expr]

    def evaluator(self, values: Mapping[str, Scalar], point: Values | None = None) -> Evaluator:
        """At the largest sizes, unless `point` gives others."""
        return Evaluator({**values, **(point or self.points[0])})

    def breaking_point(self, values: Values, condition: Expr) -> Values | None:
        """Sizes at which the schedule breaks the condition, if there are any."""
        for point in self.points:
            if not self.evaluator(values, point)(condition):
                return point
        if not self.ranging:
            return None
        broken = ~Substitution(values)(condition)
        if broken is FALSE:
            return None
        outcome = engine.solve([broken], budget=self.budget, first="z3")
        if outcome.status == "unknown":
            raise Undecided(_SPENT)
        if not outcome.found:
            return None
        sizes = list(variables(broken).values())
        smallest = engine.solve([broken], minimize=sizes, budget=self.budget.part(_FIRST_TRY * 4))
        self.include({**self.points[0], **(smallest.values or outcome.values)})
        return self.points[-1]

    def include(self, point: Values) -> None:
        if point not in self.points:
            self.points.append(point)
            self._at_points.append(Substitution(point))

    def find(self, conditions: Sequence[Expr]) -> Values | None:
        """Any schedule that meets the conditions."""
        if (found := self.guess(conditions)) is not None or self._ruled_out(conditions):
            return found
        # Now and then the wide domains hide every solution, where among a few values one is soon found.
        if found := self.among_searched(conditions, also=self._options):
            return found
        outcome = self.solve(conditions, {})
        if outcome.status == "unknown":
            raise Undecided(_SPENT)
        return outcome.values if outcome.found else None

    def guess(self, conditions: Sequence[Expr]) -> Values | None:
        """A known schedule that meets the conditions, or one a few changes away. None proves nothing."""
        fixed, rest = split_pins(conditions)
        if fixed is None or self._ruled_out(conditions):
            return None
        pinned = {name: value for name, value in fixed.items() if name in self._usual}
        for known in reversed(self._known):
            values = {**known, **pinned}
            if all(map(self.evaluator(values), reversed(rest))) and self._always(values, conditions):
                return values
        options = {name: values for name, values in self._options.items() if name not in pinned}
        values, easy = {**self._known[-1], **pinned}, set(rest)
        for _ in range(0 if self.budget.exhausted else _ROUNDS_OF_MENDING):
            origins = {instance: condition for condition in rest for instance in self.at_points(condition)}
            values, stubborn = mend(values, list(origins), options)
            self.budget.spend(_UNITS_PER_MENDING)
            if not stubborn and self._always(values, conditions):
                self._known.append(values)
                return values
            # The solver gets only the conditions that resisted. It rules them out, or gives a new start.
            easy.difference_update(origins[instance] for instance in stubborn)
            outcome = self.solve([each for each in conditions if each not in easy], {}, units=_FIRST_TRY)
            if not outcome.found:
                break
            names = variables_of(*(each for each in rest if each not in easy))
            values |= {name: outcome.values[name] for name in names if name in options}
        return None

    def _ruled_out(self, conditions: Sequence[Expr]) -> bool:
        return any(map(frozenset(conditions).issuperset, self._impossible))

    def least(
        self, conditions: Sequence[Expr], objectives: Sequence[Expr], decisive: Sequence[Expr] | None = None
    ) -> Values | None:
        """The schedule that is least in `objectives`, compared in order, at the largest sizes.

        `decisive` are a few of the conditions. The least under those alone is a bound that is often reached.
        """
        if not objectives:
            return self.find(conditions)
        goals = [self.at_points(objective)[0] for objective in objectives]
        if (
            decisive is not None
            and (bound := self.solve(decisive, {}, goals, _FIRST_TRY / 2)).status == "optimal"
        ):
            reached = [goal <= least for goal, least in zip(goals, bound.objective, strict=True)]
            also = {name: [value] for name, value in bound.values.items()}
            if found := self.among_searched([*conditions, *reached], also=also):
                return found
        outcome = self.solve(conditions, {}, objectives, _FIRST_TRY)
        if outcome.decided:
            return outcome.values if outcome.found else None
        # A schedule from among the searched values leaves only the easier question of whether any beats it.
        best = self.among_searched(conditions, objectives) or outcome.values or self.find(conditions)
        if best is None:
            return None
        settled = list(conditions)
        for goal in goals:
            better = [*settled, goal < self.evaluator(best)(goal)]
            outcome = self.solve(better, {}, [goal], self.budget.remaining / 4)
            self.complete &= outcome.decided
            best = outcome.values or best
            settled.append(goal <= self.evaluator(best)(goal))
        return best

    def tidy(self, values: Values, conditions: Sequence[Expr], objectives: Sequence[Expr]) -> Values:
        """Of the schedules as good as this one, the one that comes first in the order of the search."""
        goals = [self.at_points(objective)[0] for objective in objectives]
        as_good = [goal <= self.evaluator(values)(goal) for goal in goals]
        return (
            self.among_searched([*conditions, *as_good], also={name: [values[name]] for name in values})
            or values
        )

    def among_searched(
        self,
        conditions: Sequence[Expr],
        objectives: Sequence[Expr] = (),
        also: Domains | None = None,
    ) -> Values | None:
        """A try among the values that `plan` searches, and `also`. None proves nothing."""
        domains: dict[str, Sequence[Scalar]] = {
            name: (*item.search, *(value for value in (also or {}).get(name, ()) if value in item.var.domain))
            for name, item in self.model.fields.items()
        }
        for condition in (part for whole in conditions for part in conjuncts(whole)):
            names = self.names_in(condition)
            if len(names) == 1 and (name := min(names)) in domains:
                domains[name] = [value for value in domains[name] if Evaluator({name: value})(condition)]
        searched = {name: list(dict.fromkeys(values)) for name, values in domains.items() if values}
        outcome = self.solve(
            conditions, searched, objectives, self.budget.remaining / 4, ordered=not objectives
        )
        return outcome.values if outcome.found else None

    def _always(self, values: Values, conditions: Sequence[Expr]) -> bool:
        return self.breaking_point(values, all_of(*conditions)) is None

    def solve(
        self,
        conditions: Sequence[Expr],
        domains: Domains,
        objectives: Sequence[Expr] = (),
        units: float = math.inf,
        ordered: bool = False,
        branching: Sequence[str] = (),
    ) -> Outcome:
        """Like `engine.solve`, with the conditions holding at every size.

        It solves for the sizes seen so far, and adds any size that breaks the answer, until none does.
        """
        fixed, rest = split_pins(conditions)
        if fixed is None or self._ruled_out(conditions):
            return Outcome("infeasible")
        if any(value not in domains.get(name, [value]) for name, value in fixed.items()):
            return Outcome("infeasible")
        anywhere = not domains
        domains = {**domains, **{name: (value,) for name, value in fixed.items() if name in self._usual}}
        rest += [self.ranging[name] == value for name, value in fixed.items() if name in self.ranging]
        goals = [self.at_points(objective)[0] for objective in objectives]
        budget = self.budget.part(
            min(units, self.budget.remaining * (_BEFORE_CHECKING if self.ranging else 1))
        )
        while True:
            instances = [instance for condition in rest for instance in self.at_points(condition)]
            outcome = engine.solve(
                instances,
                domains=domains,
                minimize=goals,
                ordered=ordered,
                budget=budget,
                branching=branching,
            )
            if outcome.status == "infeasible" and anywhere:
                self._impossible.append(frozenset(conditions))
            if not outcome.found:
                return outcome
            values = {**self._usual, **outcome.values}
            try:
                if not self.ranging or self._always(values, rest):
                    self._known.append(values)
                    return replace(outcome, values=values)
            except Undecided:
                return Outcome("unknown")


def split_pins(conditions: Sequence[Expr]) -> tuple[Values | None, list[Expr]]:
    """The values that conditions set outright, or None if that is impossible; and the other conditions."""
    fixed: Values = {}
    rest = []
    for condition in conditions:
        if condition.op == "eq" and condition.args[0].op == "var" and condition.args[1].is_const:
            var, value = condition.args[0], condition.args[1].payload
            if value not in var.domain or fixed.setdefault(var.name, value) != value:
                return None, []
        elif condition is FALSE:
            return None, []
        elif condition is not TRUE:
            rest.append(condition)
    return fixed, rest
