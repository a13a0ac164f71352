"""Dispatch: ranges of sizes cut into a few regions, each with its own plan."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from numbers import Real

from tileproof.constraints.errors import InputError
from tileproof.constraints.outcome import Budget
from tileproof.planner.operations import Operation
from tileproof.planner.search.dispatch.cutting import cells_of, cut
from tileproof.planner.search.dispatch.proof import prove_table
from tileproof.planner.search.dispatch.survey import Survey
from tileproof.planner.search.dispatch.table import MAX_REGIONS, Dispatch
from tileproof.planner.search.plans.plan import make_plan
from tileproof.planner.search.question import Question, Targets
from tileproof.planner.search.requirements import Where, read_requirements

__all__ = ["Dispatch", "dispatch"]

MAX_RANGES = 6
MAX_SOLVES = 10_000
_MOST_CELLS = 400


def dispatch(
    op: Operation,
    target: Targets,
    within: float = 0.04,
    *,
    where: Where = (),
    lowering: str | None = None,
    solves: int = 48,
    budget: float | None = None,
) -> Dispatch:
    """Cuts the operation's ranges into few regions, each with a plan that is legal throughout it.

    The best schedule is solved for at up to `solves` sizes. A region's plan is predicted to take at most
    `1 + within` times as long as the best of all those schedules; the table's `excess` says if it does.
    `budget` is for each solve and for each proof.
    """
    question = Question.of(op, target, lowering)
    where = list(where) if isinstance(where, Iterator) else where
    question = question.requiring(read_requirements(where, question.model))
    if not 1 <= len(op.ranges) <= MAX_RANGES:
        raise InputError(
            f"dispatch needs from 1 to {MAX_RANGES} sizes that are a Range, and {op} has {len(op.ranges)}"
        )
    if isinstance(within, bool) or not isinstance(within, Real) or not 0 <= float(within) < math.inf:
        raise InputError(f"within must be a share of zero or more, such as 0.08, not {repr(within)[:100]}")
    if type(solves) is not int or not 1 <= solves <= MAX_SOLVES:
        raise InputError(f"solves must be a whole number from 1 to {MAX_SOLVES:,}, not {repr(solves)[:100]}")
    survey = Survey(question, where, Budget.of(budget).units)
    grid = survey.grid
    survey.explore(float(within), solves)
    cells = max(round(_MOST_CELLS ** (1 / len(op.ranges))), 2)
    while True:
        edges = survey.edges(cells)
        for cell in cells_of(edges):
            survey.ensure_legal(cell)
        slowdowns = survey.slowdowns()
        regions = cut(slowdowns, grid.weights, edges, float(within))
        if regions is None or len(regions) > MAX_REGIONS:
            cells = max(cells * 3 // 4, 2)
            continue
        plans = [
            make_plan(op.at(grid.ranges(box)), question.targets, question.lowering, survey.schedules[chosen])
            for box, chosen in regions
        ]
        proof = prove_table(op, plans, where, survey.units)
        if proof.counterexample is None:
            break
        # Only where the grid leaves sizes out, or a region's own rules are stricter than the whole range's.
        point = grid.point_below(proof.counterexample)
        survey.forbid(next(chosen for box, chosen in regions if grid.contains(box, point)), point)
    table = Dispatch(
        op,
        tuple(replace(plan, confirmed="solved") if proof else plan for plan in plans),
        float(within),
        max(float(slowdowns[chosen][box].max()) for box, chosen in regions) - 1,
        tuple(grid.sizes_at(point) for point in sorted(survey.solved)),
        grid.count,
        tuple(survey.notes),
    )
    vars(table)["proof"] = proof
    return table
