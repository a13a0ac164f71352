"""Divides cells along their open variables, leaving out the values that simple conditions forbid."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tileproof.constraints.bounding.intervals import Intervals
from tileproof.constraints.bounding.tables import OPEN, PLACE, Spans, ends_of, look_up
from tileproof.constraints.expr import Expr, all_of, walk
from tileproof.constraints.problem import SHORT_LIST, remembered
from tileproof.constraints.tabulate import Tabulator

# A short list has a bit for each value in one word.
_BITS = np.uint64(1) << np.arange(SHORT_LIST, dtype=np.uint64)
_FILTER_CELLS, _JOINT_CELLS = 12_000, 4_000
_FEW_NODES = 32


def _value_bits(variables: Sequence[Expr]) -> Any:
    """By variable and place, a bit for each value that the place stands for."""
    return np.array([[_BITS[: len(var.domain)].sum(), *_BITS] for var in variables], np.uint64)


class _Filter(NamedTuple):
    axes: tuple[Expr, ...]
    masks: list[Any]
    """For each axis: by cell, a bit for each of its values that may hold there."""


_filters: dict[Expr, _Filter | None] = {}


def _filter_of(tabulate: Tabulator, condition: Expr) -> _Filter | None:
    if (table := ends_of(tabulate, condition)) is None:
        return None
    masks = []
    for axis, var in enumerate(table.axes):
        bits = np.append(np.uint64(0), _BITS[: len(var.domain)])
        own = np.ascontiguousarray(table.most * bits.reshape(-1, *[1] * (len(table.axes) - axis - 1)))
        np.moveaxis(own, axis, 0)[OPEN] = own.sum(axis)
        masks.append(own)
    return _Filter(table.axes, masks)


def _joined(conditions: Sequence[Expr], spans: Spans) -> list[Expr]:
    """One table for conditions that share variables takes fewer lookups, and sees what follows from both."""
    groups: list[tuple[int, list[Expr]]] = []
    for condition in sorted(conditions, key=lambda each: -spans.size(spans.mask(each))):
        own = spans.mask(condition)
        fitting = [
            at
            for at, (mask, _) in enumerate(groups)
            if mask & own and spans.size(mask | own) <= max(_JOINT_CELLS, spans.size(mask))
        ]
        if fitting:
            at = min(fitting, key=lambda at: spans.size(own & ~groups[at][0]))
            groups[at] = groups[at][0] | own, [*groups[at][1], condition]
        else:
            groups.append((own, [condition]))
    return [all_of(*members) for _, members in groups]


class Divider:
    def __init__(self, variables: list[Expr], conditions: Sequence[Expr], spans: Spans) -> None:
        rows, make = {var: row for row, var in enumerate(variables)}, Tabulator(_FILTER_CELLS)
        self._places = [PLACE(len(var.domain) + 1) for var in variables]
        self.bits = _value_bits(variables)
        self._every = self.bits[:, [OPEN]]
        self._filters: list[tuple[list[int], list[Any]]] = []
        small = {each: spans.size(spans.mask(each)) <= _FILTER_CELLS for each in conditions}
        rest = [each for each in conditions if not small[each]]
        for condition in _joined([each for each in conditions if small[each]], spans):
            if found := remembered(_filters, condition, partial(_filter_of, make)):
                self._filters.append(([rows[var] for var in found.axes], found.masks))
            else:
                rest.append(condition)
        short = {each: sum(1 for _ in walk(each)) <= _FEW_NODES for each in rest}
        self._short = Intervals(variables, spans, [each for each in rest if short[each]], ())
        self.unchecked = [each for each in rest if not short[each]]
        """The conditions that take too long to check after each variable."""

    def allowed(self, cells: Any) -> Any:
        """A bit for each value of each variable."""
        allowed = self._every.repeat(cells.shape[1], 1)
        places, found = list(cells), list(allowed)
        for rows, masks in self._filters:
            index = places[rows[0]]
            for row in rows[1:]:
                index = index * self._places[row] + places[row]
            index = index.astype(np.intp)
            for row, own in zip(rows, masks, strict=True):
                found[row] &= look_up(own, index)
        return allowed

    def settle(self, cells: Any) -> tuple[Any, Any]:
        """A variable that is left with one value takes it. This gives the allowed values, and how many they are."""
        masks = self.allowed(cells)
        counts = np.bitwise_count(masks)
        forced = np.flatnonzero((cells == OPEN) & (counts == 1))
        cells.put(forced, np.bitwise_count(masks.take(forced) - 1) + 1)
        return masks, counts

    def choose(self, cells: Any, rows: Any, columns: Any, masks: Any) -> tuple[Any, Any]:
        """Each of these columns with each allowed value of that row's variable, and which of them each came from."""
        bits = np.flatnonzero(np.unpackbits(masks.astype("<u8").view(np.uint8), bitorder="little").view(bool))
        origins = bits // SHORT_LIST
        parts = cells.take(columns[origins], 1)
        parts[rows[origins], np.arange(len(bits))] = bits % SHORT_LIST + 1
        possible = self._short.possible(parts)
        return parts.compress(possible, 1), origins[possible]

    def __call__(self, cells: Any, order: Any, most: int) -> Any:
        """Each cell in about `most` parts, along its first open variables in `order`."""
        urgency = np.empty((len(order), 1), PLACE)
        urgency[order, 0] = np.arange(len(order), 0, -1)
        wholes, done = np.arange(cells.shape[1]), []
        first = True
        while cells.size:
            masks, counts = self.settle(cells)
            possible, next_up = counts.all(0), ((cells == OPEN) * urgency).max(0)
            rows = order.take(-next_up, mode="wrap")
            flat = rows * len(rows) + np.arange(len(rows))
            parts = np.bincount(wholes, counts.take(flat) * possible)
            divides = possible & (next_up > 0) & (first or parts[wholes] <= most)
            done.append(cells.compress(possible & ~divides, 1))
            columns = np.flatnonzero(divides)
            cells, origins = self.choose(cells, rows[columns], columns, masks.take(flat[columns]))
            wholes, first = wholes[columns[origins]], False
        return np.concatenate(done, 1)
