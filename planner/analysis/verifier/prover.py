"""Decides whether conditions can hold together: by their bounds, by listing few values, or with Z3."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from tileproof.constraints import smt
from tileproof.constraints.errors import Undecided
from tileproof.constraints.expr import FALSE, Expr, all_of, integer, maximum, variables, walk
from tileproof.constraints.outcome import Budget
from tileproof.planner.analysis.verifier.lookups import StandIns, has_lookups, is_exact
from tileproof.planner.analysis.verifier.products import is_nonlinear, linearised
from tileproof.planner.analysis.verifier.terms import Values, cases, conjuncts, grid, names, tabulate
from tileproof.planner.analysis.verifier.work import spend

_MOST_LISTED = 1 << 19
_MOST_RANKED = 1 << 17
_LINEAR_UNITS = 2.0
_QUERY_UNITS = 6.0
_TIDYING_UNITS = 0.5

GUESSED = integer("guessed#", 0, 1) == 1
"""Stands in a fact for the cases that it leaves open. A proof covers them, and a counterexample avoids them."""


class Prover:
    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self._answers: dict[object, Values | str | None] = {}

    def holds(self, facts: Iterable[Expr], goal: Expr, quick: bool = False) -> bool:
        """True only with a proof that `facts` imply `goal`. A `quick` one leaves products to linear lemmas."""
        facts, stand_ins = list(facts), StandIns()
        if has_lookups(goal, *facts):
            goal, facts = stand_ins.rewrite(goal), [*map(stand_ins.rewrite, facts), *stand_ins.facts()]
        try:
            return self._solve(related(conjuncts(~goal), conjuncts(*facts))[0], quick) is None
        except Undecided:
            return False

    def reduced(self, facts: Sequence[Expr], condition: Expr) -> Expr:
        """The same condition wherever `facts` hold, less the parts that follow from those before them."""
        kept: list[Expr] = []
        proved: list[Expr] = []
        for part in conjuncts(condition):
            # A bound between two of its own pieces, such as a remainder and its divisor, is often the missing step.
            pieces = set(walk(part))
            hints = [hint for hint in proved if hint.op == "lt" and pieces.issuperset(hint.args)]
            (proved if self.holds([*facts, *kept, *hints], part, quick=True) else kept).append(part)
        return all_of(*kept)

    def counterexample(self, facts: Iterable[Expr], goal: Expr, least: Sequence[Expr] = ()) -> Values | None:
        """Values under which `facts` hold and `goal` does not, or None if there are none.

        They are made small in the order of `least`, as far as that is cheap. Raises Undecided.
        """
        facts, stand_ins = list(facts), StandIns()
        if has_lookups(goal, *facts, *least):
            guessed = [] if is_exact(goal, *facts) else [GUESSED]
            least = [stand_ins.rewrite(item) for item in least if is_exact(item)]
            goal, facts = (
                stand_ins.rewrite(goal),
                [*map(stand_ins.rewrite, facts), *stand_ins.facts(), *guessed],
            )
            small = [maximum(var, -var) for var in stand_ins.variables]
            found = self.counterexample(facts, goal, [*least, *small])
            return None if found is None else stand_ins.named(found)
        near, far = related(conjuncts(~goal), conjuncts(*facts))
        found = self._solve(near)
        rest = None if found is None else self._solve(far)
        if found is None or rest is None:
            return None
        if not names(GUESSED).isdisjoint(found | rest):
            near, far = [*near, *far, ~GUESSED], []
            if (found := self._solve(near)) is None:
                raise Undecided("it depends on a value that is not followed exactly")
        values = {**{name: var.lo for name, var in variables(*least).items()}, **rest, **found}
        objectives = [item for item in least if not item.is_const]
        if objectives and not self.budget.exhausted:
            values.update(self._least([*near, *far], objectives))
        return values

    def _least(self, conditions: list[Expr], objectives: list[Expr]) -> Values:
        if domains := _listed(list(walk(*conditions, *objectives)), _MOST_RANKED):
            return _first(domains, conditions, objectives) or {}
        tidy = smt.solve(conditions, minimize=objectives, budget=self.budget.part(_TIDYING_UNITS))
        return {name: int(value) for name, value in tidy.values.items()}

    def example(self, conditions: Iterable[Expr], least: Sequence[Expr] = ()) -> Values | None:
        return self.counterexample((), ~all_of(*conditions), least)

    def _solve(self, conditions: list[Expr], quick: bool = False) -> Values | None:
        if not conditions:
            return {}
        if any(condition is FALSE for condition in conditions):
            return None
        key = frozenset(conditions), quick
        if key not in self._answers:
            self._answers[key] = self._search(conditions, quick)
        answer = self._answers[key]
        if isinstance(answer, str):
            raise Undecided(answer)
        return answer

    def _search(self, conditions: list[Expr], quick: bool) -> Values | str | None:
        nodes = list(walk(*conditions))
        if len(set().union(*map(names, conditions))) != sum(node.op == "var" for node in nodes):
            return "two variables with different ranges share a name"
        spend(10 * len(nodes))
        if domains := _listed(nodes, _MOST_LISTED):
            return _first(domains, conditions)
        if any(map(is_nonlinear, nodes)):
            session = smt.Session(self.budget)
            for stage in linearised(conditions):
                for lemma in stage:
                    spend(300)
                    session.add(lemma)
                if session.check(units=_LINEAR_UNITS) == "unsat":
                    return None
            if quick:
                return "linear lemmas did not settle it"
        outcome = smt.solve(conditions, budget=self.budget.part(_QUERY_UNITS))
        if outcome.status == "unknown":
            return "the solver's budget ran out"
        return {name: int(value) for name, value in outcome.values.items()} if outcome.found else None


def _listed(nodes: list[Expr], most: int) -> dict[str, Sequence[int]] | None:
    """The variables' values, if they have at most `most` combinations and int64 holds every node."""
    domains = {node.name: node.domain for node in nodes if node.op == "var"}
    fits = cases(domains.values()) <= most and all(max(-node.lo, node.hi) < 2**62 for node in nodes)
    return domains if fits else None


def _first(
    domains: dict[str, Sequence[int]], conditions: list[Expr], objectives: Sequence[Expr] = ()
) -> Values | None:
    """The first combination that meets the conditions, of those that make each objective least in turn."""
    holds, *ranks = tabulate([all_of(*conditions), *objectives], grid(domains))
    hits = np.flatnonzero(holds)
    if not hits.size:
        return None
    for rank in ranks:
        hits = hits[rank[hits] == rank[hits].min()]
    at = np.unravel_index(hits[0], [len(domain) for domain in domains.values()])
    return {name: domain[index] for (name, domain), index in zip(domains.items(), at, strict=True)}


def related(seeds: list[Expr], others: list[Expr]) -> tuple[list[Expr], list[Expr]]:
    """`seeds` with the `others` that share variables with them, at any remove; and the rest."""
    spend(20 + len(seeds) + len(others))
    near, far = list(seeds), others
    reached = set().union(*map(names, seeds))
    while joining := [item for item in far if not names(item) or not names(item).isdisjoint(reached)]:
        spend(len(far))
        near += joining
        reached.update(*map(names, joining))
        joined = set(joining)
        far = [item for item in far if item not in joined]
    return near, far
