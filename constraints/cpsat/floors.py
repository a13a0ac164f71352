"""Lower bounds on an objective under each choice of its first few variables, as redundant constraints.

CP-SAT's own bounds say little until all of those are settled, so it would spend a conflict on each of their
thousands of combinations. With these constraints, most of their values fall to propagation alone.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import accumulate
from operator import mul
from typing import Any, TypeAlias

import numpy as np

from tileproof.constraints.cpsat.program import Linear, Program
from tileproof.constraints.expr import Expr
from tileproof.constraints.intervals import Intervals
from tileproof.constraints.problem import variables_of

Choices: TypeAlias = dict[Expr, Any]
"""Some combinations of values: for each variable, an array of indices into its domain."""

_CELLS, _DIVIDED, _PARTS = 20_000, 400, 5_000
_MOST_CELLS_OF_ALL_NODES = 24_000_000
_MOST_COMBINATIONS = 2**22
_CONSTRAINTS, _CONSTRAINTS_IF_FAR, _FAR = 1000, 380, 1.12
_SHORT_AXIS = 256
_FEW_VARIABLES = 6


class Floors:
    """A grid takes the first of the candidates. Its lowest cells are then divided along the next ones.

    `nodes` is the problem's size: a large one gets fewer cells.
    """

    def __init__(
        self, objective: Expr, conditions: Sequence[Expr], candidates: Sequence[Expr], nodes: int
    ) -> None:
        self._objective = objective
        self._simple = [each for each in conditions if len(variables_of(each)) <= _FEW_VARIABLES]
        self._cells: Choices = {}
        self._floors: Any = np.zeros(0)
        share = min(_MOST_CELLS_OF_ALL_NODES / (nodes * _CELLS), 1)
        sizes = accumulate((len(var.domain) for var in candidates), mul)
        candidates = candidates[: sum(size <= _MOST_COMBINATIONS for size in sizes)]
        if axes := self._axes(candidates, _CELLS * share):
            self._fill(axes, conditions)
            self._refine(candidates[len(self._cells) :], _PARTS * share)
        self.variables = list(self._cells)

    def _fill(self, axes: Sequence[Choices], conditions: Sequence[Expr]) -> None:
        """Keeps the cells where the conditions may hold, lowest first."""
        # NumPy is quickest with the longest axis last.
        grid = {var: row.reshape(-1, *[1] * at) for at, axis in enumerate(axes) for var, row in axis.items()}
        shape = tuple(map(_count, axes[::-1]))
        floors = np.broadcast_to(self._least(grid, conditions), shape).ravel()
        lowest = np.argsort(floors, kind="stable")[: np.count_nonzero(floors < math.inf)]
        self._cells = {var: np.broadcast_to(row, shape).ravel()[lowest] for var, row in grid.items()}
        self._floors = floors[lowest]

    def _refine(self, further: Sequence[Expr], most: float) -> None:
        """A cell that stays whole has the place -1 in the further variables."""
        parts = {var: row[:_DIVIDED] for var, row in self._cells.items()}
        for var in further:
            if _count(finer := self._divided(parts, var)) > most:
                break
            parts = finer
        if len(parts) > len(self._cells):
            floors, whole = (
                np.broadcast_to(self._least(parts, ()), _count(parts)),
                np.full(len(self._floors), -1),
            )
            self._cells = {
                var: np.append(parts[var], self._cells.get(var, whole)[_DIVIDED:]) for var in parts
            }
            self._floors = np.append(floors, self._floors[_DIVIDED:])

    def _axes(self, candidates: Sequence[Expr], most: float) -> list[Choices]:
        """A variable shares the axis before it if a condition ties them, or to lengthen the first."""
        axes: list[Choices] = []
        for var in candidates:
            more = [*axes, {var: np.arange(len(var.domain))}]
            if axes:
                joint, every = self._divided(axes[-1], var), _count(axes[-1]) * len(var.domain)
                if _count(joint) < every or (len(axes) == 1 and every <= _SHORT_AXIS):
                    more = [*axes[:-1], joint]
            if math.prod(map(_count, more)) > most:
                break
            axes = more
        return axes

    def _divided(self, choices: Choices, var: Expr) -> Choices:
        """With each value of `var` that the conditions on these variables alone allow."""
        intervals = Intervals({**choices, var: np.arange(len(var.domain))[:, None]})
        names = {var.name, *(each.name for each in choices)}
        possible = np.ones((len(var.domain), _count(choices)), bool)
        for condition in self._simple:
            if var.name in (own := variables_of(condition)) and own.keys() <= names:
                possible &= intervals.most(condition)
        values, kept = np.nonzero(possible)
        return {**{each: row[kept] for each, row in choices.items()}, var: values}

    def _least(self, places: Mapping[Expr, Any], conditions: Sequence[Expr]) -> Any:
        """Infinite where one of `conditions` cannot hold."""
        intervals = Intervals(places)
        for _ in range(2):
            intervals.assume(self._simple)
        least = intervals.least(self._objective)
        possible = (where for where in map(intervals.most, conditions) if not where.all())
        return np.where(reduce(np.logical_and, possible, np.True_), least, math.inf)

    def require(self, program: Program, goal: Linear, literals: Sequence[Sequence[int]]) -> list[int]:
        """`literals` has those of each variable's values. They are given back, lowest floor first.

        The lowest floors get the most detail.
        """
        by_floor = np.argsort(self._floors, kind="stable")
        rows, floors = [row[by_floor] for row in self._cells.values()], self._floors[by_floor]
        due: list[tuple[float, tuple[int, ...], int, Any]] = []
        if rows:
            due.append((-math.inf, (), 0, np.arange(len(floors))))
        count = 0
        while due and count < _CONSTRAINTS:
            above, when, chosen, among = heapq.heappop(due)
            count += 2  # a visit takes as long as two constraints, even if it finds none
            if depth := len(when):
                if count > _CONSTRAINTS_IF_FAR and above > _FAR * floors[0]:
                    break
                among = among[rows[depth - 1][among] == chosen]
            firsts = _firsts(rows[depth][among], len(literals[depth]))
            if -1 in firsts:
                continue
            if absent := [~each for place, each in enumerate(literals[depth]) if place not in firsts]:
                program.all_of(absent, list(when))
            for place, first in firsts.items():
                floor, below = float(floors[among[first]]), (*when, literals[depth][place])
                if floor > above:
                    program.at_least(goal, floor, list(below))
                    count += 1
                if depth + 1 < len(rows):
                    heapq.heappush(due, (floor, below, place, among))
        return [
            own[place]
            for own, row in zip(literals, rows, strict=True)
            for place in _firsts(row, len(own))
            if place >= 0
        ]


def _firsts(places: Any, count: int) -> dict[int, int]:
    """Where each of the places from -1 to `count` first stands, in that order."""
    found = np.full(count + 1, len(places))
    np.minimum.at(found, places + 1, np.arange(len(places)))
    firsts = sorted((at, place) for place, at in enumerate(found.tolist(), -1) if at < len(places))
    return {place: at for at, place in firsts}


def _count(choices: Choices) -> int:
    return len(next(iter(choices.values())))
