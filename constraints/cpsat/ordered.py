"""Minimising where ties go by an order of the variables and their values."""

from __future__ import annotations

from collections.abc import Sequence

from tileproof.constraints.cpsat.encoder import Encoder
from tileproof.constraints.cpsat.floors import Floors
from tileproof.constraints.cpsat.program import LARGEST_OBJECTIVE, ZERO, truth
from tileproof.constraints.expr import Expr, minimum
from tileproof.constraints.outcome import Budget, Status
from tileproof.constraints.problem import variables_of


def least(
    encoder: Encoder, objective: Expr, order: Sequence[str], budget: Budget, *, last: bool
) -> tuple[Status, list[int]]:
    """It branches on the leading variables of `order`, lowest floor first, and leaves the rest to CP-SAT.

    For the `last` objective, their place in the order is the low digits of the goal, and they are fixed afterwards.
    That leaves little for the slower search in order.
    """
    program, goal, named = encoder.program, encoder.integer(objective), variables_of(objective)
    listed = encoder.listed(order)
    floors = Floors(objective, encoder.conditions, [var for var in listed if var.name in named], program.size)
    choices = [encoder.choices(var) for var in floors.variables]
    first = [truth(~literal) for literal in floors.require(program, goal, choices)]
    leading = listed[: order.index(floors.variables[-1].name) + 1] if choices else []
    rank, ranks = ZERO, 1
    for var in reversed(leading):
        rank, ranks = rank.plus(encoder.place(var), ranks), ranks * len(var.domain)

    if last and leading and (most := LARGEST_OBJECTIVE // ranks) > abs(objective.lo):
        ranked = rank.plus(encoder.integer(minimum(objective, most)), ranks)
        status, solution = program.run(ranked, budget, first)
        if status != "optimal":
            return status, solution
        if goal.at(solution) < most:
            program.fix((literal for var in leading for literal in encoder.choices(var)), solution)
            return status, solution
    return program.run(goal, budget, first)
