"""The cells that may still hold the best solution, each with a floor: a lower bound on the first objective."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

import numpy as np

from tileproof.constraints.bounding.division import Divider
from tileproof.constraints.bounding.intervals import Intervals
from tileproof.constraints.bounding.tables import OPEN, PLACE, Spans
from tileproof.constraints.expr import Scalar
from tileproof.constraints.problem import Domains, Narrowed, is_short, variables_of
from tileproof.constraints.sums import collected

_CELLS_PER_ROUND = 2500  # fewer, and Python's time for each NumPy call is most of it
_ROUNDS_PER_DOUBLING, _PARTS = 16, 8
_FIRST_PROBE, _BETWEEN_PROBES, _SAMPLE = 4000, 10_000, 16
_STEEPNESS = 5  # a floor that rises by a fifth is taken to leave a quarter of the work
_USEFUL = 0.2  # a variable goes first if its n values leave under n^0.2 times the work
_MOST_IN_A_BOX = 200


class Frontier:
    """Its variables are those with few values. The others stay open in every cell."""

    def __init__(self, problem: Narrowed, order: Sequence[str], branching: Sequence[str]) -> None:
        named = variables_of(*problem.conditions, *problem.minimize)
        listed = {name: var for name, var in named.items() if is_short(var.domain)}
        self.variables = [listed[name] for name in dict.fromkeys((*order, *listed)) if name in listed]
        self._breaking_ties = len([*takewhile(listed.__contains__, filter(named.__contains__, order))])
        self._spans = Spans(self.variables)
        self._divide = Divider(self.variables, problem.conditions, self._spans)
        self._bits = self._divide.bits
        objective = collected(problem.minimize[0])
        self._intervals = Intervals(self.variables, self._spans, self._divide.unchecked, [objective])
        self._later = Intervals(self.variables, self._spans, (), [*map(collected, problem.minimize[1:])])
        costly = variables_of(objective)
        names = [var.name for var in self.variables]
        usual = (name for name in (*branching, *filter(costly.__contains__, names), *names) if name in listed)
        self._order = self._usual = np.array([*map(names.index, dict.fromkeys(usual))])
        self._next_probe, self._growth = _FIRST_PROBE, 1.0
        self._cutoff: list[float] = [math.inf]
        self.bounded = 0
        """How many cells have been given a floor."""
        self._cells = np.full((len(self.variables), 1), OPEN, PLACE)
        self._floors, self._open = np.full(1, -math.inf), np.full(1, len(self.variables), PLACE)

    def __len__(self) -> int:
        return len(self._floors)

    @property
    def steps(self) -> int:
        """NumPy calls for each cell."""
        return self._intervals.size

    def _lowest(self, count: int) -> tuple[Any, Any]:
        """Those cells, and the rest. Of equal floors, the more finely divided come first."""
        rank = self._floors + self._open / (len(self.variables) + 1)
        by_rank = np.argpartition(rank, min(count, len(self)) - 1)
        low = by_rank[:count]
        return low[np.argsort(rank[low], kind="stable")], by_rank[count:]

    def refine(self) -> None:
        """Divides the lowest cells."""
        low, rest = self._lowest(
            math.ceil(max(_CELLS_PER_ROUND, self.bounded / _ROUNDS_PER_DOUBLING) / self._growth)
        )
        wholes = self._cells.take(low, 1)
        if self.bounded > self._next_probe and len(rest):
            self._order = self._probe(wholes, self._floors[low])
            self._next_probe = self.bounded + max(_BETWEEN_PROBES, self.bounded // 8)
        cells = self._divide(wholes, self._order, max(_PARTS, _CELLS_PER_ROUND // len(low) // 2))
        self._growth = max((self._growth + cells.shape[1] / len(low)) / 2, 1) if len(rest) else _PARTS
        floors = self._bound(cells)
        kept = self._may_win(cells, floors)
        cells = cells.compress(kept, 1)
        self._cells = np.concatenate((self._cells.take(rest, 1), cells), 1)
        self._floors = np.concatenate((self._floors[rest], floors[kept]))
        self._open = np.concatenate((self._open[rest], (cells == OPEN).sum(0, PLACE)))

    def _bound(self, cells: Any) -> Any:
        self.bounded += cells.shape[1]
        return self._intervals.floors(cells)[0]

    def _probe(self, cells: Any, floors: Any) -> Any:
        """The usual order, after the variables whose values raise the floors of a sample most, for their number."""
        sample = slice(None, None, -(-len(floors) // _SAMPLE))
        cells, floors, count = cells[:, sample], floors[sample], len(cells)
        rows, columns = np.nonzero(cells == OPEN)
        parts, origins = self._divide.choose(cells, rows, columns, self._divide.allowed(cells)[rows, columns])
        self._divide.settle(parts)
        before = floors[columns[origins]]
        rise = np.maximum(self._bound(parts) - before, 0) / (np.abs(before) + 1)
        tried = np.maximum(np.bincount(rows, minlength=count), 1)
        growth = np.bincount(rows[origins], rise < math.inf, count) / tried
        left = np.bincount(rows[origins], (1 + _STEEPNESS * rise) ** -2, count) / tried
        waste = np.log(np.maximum(left, 1e-3)) / np.log(np.maximum(growth, 1.2))
        return self._usual[np.argsort(np.minimum(waste, _USEFUL)[self._usual], kind="stable")]

    def _may_win(self, cells: Any, floors: Any) -> Any:
        """A tie with the cutoff goes by the later objectives, and then by the order."""
        kept = (floors <= self._cutoff[0]) & (floors < math.inf)
        if len(self._cutoff) > 1 and len(tied := np.flatnonzero(floors == self._cutoff[0])):
            cells = cells.take(tied, 1)
            keys = np.concatenate((self._later.floors(cells), np.maximum(cells[: self._breaking_ties], 1)))
            after = keys - np.array(self._cutoff[1:])[:, None]
            kept[tied] = after[(after != 0).argmax(0), np.arange(len(tied))] <= 0
        return kept

    def _keep(self, kept: Any) -> None:
        self._cells, self._floors, self._open = (
            self._cells.compress(kept, 1),
            self._floors[kept],
            self._open[kept],
        )

    def cut(self, objective: Sequence[int], values: Mapping[str, Scalar]) -> None:
        """Drops the cells that cannot beat this solution."""
        places = [var.domain.index(values[var.name]) + 1 for var in self.variables[: self._breaking_ties]]
        self._cutoff = [*map(_not_below, objective), *places]
        self._keep(self._may_win(self._cells, self._floors))

    def lowest_is_within(self, still_open: int) -> bool:
        return bool(self._open[self._lowest(1)[0][0]] <= still_open)

    def take(self, combinations: int, still_open: int) -> Domains:
        """A box around the lowest cells that have so few open variables, as many as fit. All that it holds leave."""
        low = self._lowest(_MOST_IN_A_BOX)[0]
        still_open = max(still_open, self._open[low].min())  # large floors swallow the rank's fraction
        cells = self._cells.take(low[self._open[low] <= still_open], 1)
        hulls = np.bitwise_or.accumulate(np.take_along_axis(self._bits, cells, 1), 1)
        sizes = np.bitwise_count(hulls).prod(0, float)
        hull = hulls[:, max(int(np.count_nonzero(sizes <= combinations)) - 1, 0)]
        inside = np.arange(len(self))
        for places, bits, mask in zip(self._cells, self._bits, hull, strict=True):
            inside = inside[(bits & ~mask == 0).take(places[inside])]
        self._keep(np.bincount(inside, minlength=len(self)) == 0)
        return self._domains(hull)

    def hull(self) -> Domains:
        """A box around all the cells."""
        rows = zip(self._cells, self._bits, strict=True)
        return self._domains(
            np.array([np.bitwise_or.reduce(bits[np.unique(places)]) for places, bits in rows])
        )

    def _domains(self, hull: Any) -> Domains:
        return {
            var.name: tuple(value for at, value in enumerate(var.domain) if mask >> at & 1)
            for var, mask in zip(self.variables, hull.tolist(), strict=True)
        }


def _not_below(number: int) -> float:
    return float(number) if float(number) >= number else math.nextafter(number, math.inf)
