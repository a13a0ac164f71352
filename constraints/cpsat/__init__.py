"""The CP-SAT back end."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from tileproof.constraints.cpsat.encoder import Encoder
from tileproof.constraints.cpsat.program import LARGEST_OBJECTIVE, ZERO, Creeping
from tileproof.constraints.outcome import Budget, Outcome, Status
from tileproof.constraints.problem import Narrowed
from tileproof.constraints.sums import collected

_CEILING = 2**50
_BEFORE_THE_ORDER = 0.9


def decide(problem: Narrowed, order: Sequence[str], budget: Budget) -> Outcome:
    """Ties go by `order`. It is "unknown" too where the numbers cannot be made to fit in 64 bits.

    An objective's bounds are loose where a variable both multiplies and divides. One that may be too large is
    searched under a ceiling, which bounds its parts too. The least value there is the least of all.
    """
    large = [place for place, objective in enumerate(problem.minimize) if objective.hi > LARGEST_OBJECTIVE]
    if not large:
        return _in_64_bits(problem, order, budget)
    before, settled = replace(problem, minimize=problem.minimize[: large[-1]]), None
    if before.minimize and (settled := decide(before, (), budget)).status != "optimal":
        return settled
    limits = (*settled.objective[: large[-1]], _CEILING) if settled else (_CEILING,)
    capped = (objective <= limit for objective, limit in zip(problem.minimize, limits, strict=False))
    outcome = _in_64_bits(replace(problem, conditions=(*problem.conditions, *capped)), order, budget)
    if outcome.found:
        return outcome
    settled = settled or _in_64_bits(before, (), budget)
    return replace(settled, status="feasible") if settled.found else settled


def _in_64_bits(problem: Narrowed, order: Sequence[str], budget: Budget) -> Outcome:
    try:
        with suppress(Creeping):
            return _decide(problem, order, budget)
        return _decide(problem.ranked(order), (), budget)
    except OverflowError:
        return Outcome("unknown")


def _decide(problem: Narrowed, order: Sequence[str], budget: Budget) -> Outcome:
    if budget.exhausted:
        return Outcome("unknown")
    encoder = Encoder(problem.conditions)
    program = encoder.program
    objectives = [each for each in map(collected, problem.minimize) if not each.is_const]
    goals = [encoder.integer(objective) for objective in objectives]
    order = [name for name in order if encoder.has(name)]
    status: Status = "optimal"
    solution: list[int] = []
    for goal in goals:
        status, found = program.run(
            goal, budget.part(budget.remaining * _BEFORE_THE_ORDER) if order else budget
        )
        solution = found if status == "optimal" else solution or found
        if status != "optimal":
            break
        program.keep(goal, solution)
    if status == "infeasible":
        return Outcome(status)
    # This breaks ties. Where the search for the best found nothing, it may find something.
    if not goals or (order and (status == "optimal" or not solution)):
        last, found = program.run(ZERO, budget, encoder.in_order(order))
        status, solution = status if last == "optimal" else last, found or solution
    if not solution:
        return Outcome(status)
    return problem.answer("optimal" if status == "optimal" else "feasible", encoder.values(solution))
