"""Minimising box by box. The solver gets the part where the floors are lowest, and floors rule out the rest.

A solver spends a conflict on each of thousands of tiles that cannot win. Interval arithmetic dismisses them in bulk.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from tileproof.constraints.bounding.frontier import Frontier
from tileproof.constraints.expr import walk
from tileproof.constraints.outcome import Budget, Outcome
from tileproof.constraints.problem import Domains, Narrowed, is_short, variables_of

_FEW_COMBINATIONS, _MOST_COMBINATIONS = 10**5, 10**30
_STILL_OPEN = 0.3  # of the variables, in the cells of the first box
_MOST_CELLS = 1_500_000
_UNITS_PER_STEP = 2.5e-9
_UNITS_PER_BOX_STEP = 1e-5  # for narrowing and encoding


def least(
    problem: Narrowed,
    order: Sequence[str],
    branching: Sequence[str],
    budget: Budget,
    decide: Callable[[Narrowed], Outcome],
) -> Outcome:
    """What `decide` would answer for the whole problem."""
    if problem.combinations <= _FEW_COMBINATIONS:
        return decide(problem)
    # A simple objective ties in too many cells to guide them, and the solver needs no help with it.
    sizes = [sum(1 for _ in walk(objective)) for objective in problem.minimize]
    if not (simple := next(at for at, size in enumerate(sizes) if 2 * size > max(sizes))):
        return _by_boxes(problem, order, branching, budget, decide)
    first = decide(replace(problem, minimize=problem.minimize[:simple]))
    if first.status != "optimal":
        return first
    reached = map(operator.le, problem.minimize[:simple], first.objective)
    rest = replace(problem, minimize=problem.minimize[simple:]).within({}, [*reached])
    best = rest and _by_boxes(rest, order, branching, budget, decide)
    return best if best and best.found else replace(first, status="feasible")


def _by_boxes(
    problem: Narrowed,
    order: Sequence[str],
    branching: Sequence[str],
    budget: Budget,
    decide: Callable[[Narrowed], Outcome],
) -> Outcome:
    """The problem's objectives are the last of those that an outcome gives."""
    goal, count = problem.minimize[0], len(problem.minimize)
    if goal.is_const or not all(is_short(var.domain) for var in variables_of(goal).values()):
        return decide(problem)
    try:
        frontier = Frontier(problem, order, branching)
    except OverflowError:
        return decide(problem)

    def rank(outcome: Outcome) -> tuple[int, ...]:
        return (*outcome.objective, *(problem.domains[name].index(outcome.values[name]) for name in order))

    best = Outcome("infeasible")
    for box in _boxes(frontier, budget.part(budget.remaining / 2)):
        as_good = [goal <= best.objective[-count]] if best.found else []
        if (part := problem.within(box, as_good)) is None:
            continue
        outcome = decide(part)
        if outcome.found and not (best.found and rank(best) < rank(outcome)):
            frontier.cut((best := outcome).objective[-count:], best.values)
        if not outcome.decided:
            return replace(best, status="feasible") if best.found else outcome
    return best


def _boxes(frontier: Frontier, budget: Budget) -> Iterator[Domains]:
    """They grow, so that there are few even where the floors say little."""
    every = len(frontier.variables)
    count, still_open = _FEW_COMBINATIONS, int(every * _STILL_OPEN)
    while frontier and frontier.bounded < _MOST_CELLS and count < _MOST_COMBINATIONS and not budget.exhausted:
        if frontier.lowest_is_within(still_open):
            yield frontier.take(count, still_open)
            count, still_open = count * 100, 0
            budget.spend(frontier.steps * _UNITS_PER_BOX_STEP)
        else:
            before = frontier.bounded
            frontier.refine()
            budget.spend((frontier.bounded - before) * frontier.steps * _UNITS_PER_STEP)
    if frontier:
        yield frontier.hull()
