"""Lower bounds on an objective under each choice of its first few variables, as redundant constraints.

CP-SAT's own bounds say little until all of those are settled, so it would spend a conflict on each of their
thousands of combinations. With these constraints, most of their values fall to propagation alone.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tileproof.constraints.cpsat.program import Linear, Program
from tileproof.constraints.expr import Expr
from tileproof.constraints.intervals import Intervals

_CELLS, _REFINED, _PARTS = 10_000, 700, 12
_CELLS_OF_ALL_NODES = 16_000_000
_CONSTRAINTS = 400


class Floors:
    """`least` has an axis for each of `variables`, and is infinite where the conditions cannot hold.

    A coarse grid takes the first of the candidates. Its lowest cells are then divided along the next ones.
    """

    def __init__(
        self, objective: Expr, conditions: Sequence[Expr], candidates: Sequence[Expr], nodes: int
    ) -> None:
        outer = _fitting(candidates, cells := min(_CELLS, _CELLS_OF_ALL_NODES // nodes))
        inner = _fitting(candidates[len(outer) :], _PARTS * cells // _CELLS)
        self.variables = outer + inner
        # NumPy is quickest with the longest axes last.
        shape, parts = ([len(var.domain) for var in each[::-1]] for each in (outer, inner))
        places = dict(zip(outer[::-1], np.indices(shape, sparse=True), strict=True))
        coarse = np.broadcast_to(_least(objective, conditions, places), shape)
        least = np.broadcast_to(coarse.ravel(), [*parts, coarse.size]).copy()
        if outer and inner:
            lowest = np.argsort(coarse, axis=None, kind="stable")[:_REFINED]
            *within, _ = np.indices([*parts, 1], sparse=True)
            places = dict(zip(self.variables[::-1], [*within, *np.unravel_index(lowest, shape)], strict=True))
            least[..., lowest] = np.maximum(least[..., lowest], _least(objective, conditions, places))
        self.least = least.reshape(parts + shape).T

    def require(self, program: Program, goal: Linear, choices: Sequence[Sequence[int]]) -> None:
        """`choices` has the literals of each variable's values. The lowest bounds get the most detail."""
        levels = [self.least]
        while levels[0].ndim:
            levels.insert(0, levels[0].min(-1))
        due: list[tuple[float, tuple[int, ...]]] = [(-math.inf, ())] if choices else []
        count = 0
        while due and count < _CONSTRAINTS:
            above, chosen = heapq.heappop(due)
            when = [literals[place] for literals, place in zip(choices, chosen, strict=False)]
            for place, floor in enumerate(levels[len(chosen) + 1][chosen].tolist()):
                if floor > above:
                    program.at_least(goal, floor, [*when, choices[len(chosen)][place]])
                    count += 1
                if floor < math.inf and len(chosen) + 1 < len(choices):
                    heapq.heappush(due, (floor, (*chosen, place)))

    def lowest_first(self, axis: int) -> list[int]:
        others = tuple(other for other in range(self.least.ndim) if other != axis)
        places: list[int] = np.argsort(self.least.min(others), kind="stable").tolist()
        return places


def _fitting(variables: Sequence[Expr], cells: int) -> list[Expr]:
    taken = []
    for var in variables:
        if not (cells := cells // len(var.domain)):
            break
        taken.append(var)
    return taken


def _least(objective: Expr, conditions: Sequence[Expr], places: Mapping[Expr, Any]) -> Any:
    intervals = Intervals(places)
    try:
        least = intervals.least(objective)
        for condition in conditions:
            if not (possible := intervals.most(condition)).all():
                least = np.where(possible, least, math.inf)
    except OverflowError:
        return np.float64(-math.inf)
    return least
