"""Interval arithmetic over arrays: bounds on expressions in many cells at once."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, TypeAlias

import numpy as np

from tileproof.constraints.bounding.tables import OPEN, PLACE, Ends, Spans, ends_of, look_up
from tileproof.constraints.expr import Expr, maximum, minimum
from tileproof.constraints.problem import remembered
from tileproof.constraints.sums import collected, monotone
from tileproof.constraints.tabulate import Tabulator

Function: TypeAlias = Callable[[Any, Any], Any]

# Doubles divide several times faster than integers. Up to here they are exact; past it bounds round outwards.
_EXACT, _ROUNDING, _LARGEST = 2**52, 2.0**-50, 2**500
_TABLE_CELLS = 2000
_CELLS_AT_ONCE = 4096  # so that the arrays in use stay in the processor's cache
_RISING: dict[str, Function] = {
    "add": np.add, "min": np.minimum, "max": np.maximum, "and": np.logical_and, "or": np.logical_or,
}  # fmt: skip
_NONE, _ENDLESS = np.array(0.0), np.array(math.inf)
_tables: dict[Expr, Ends | None] = {}


class Intervals:
    """Compiled once into a list of NumPy calls. A declared bound past 2^500 raises `OverflowError`."""

    def __init__(
        self, variables: Sequence[Expr], spans: Spans, conditions: Sequence[Expr], numbers: Sequence[Expr]
    ) -> None:
        self._rows, self._spans = {var: row for row, var in enumerate(variables)}, spans
        self._tabulate = partial(ends_of, Tabulator(_TABLE_CELLS))
        self._ends: tuple[dict[Expr, int], dict[Expr, int]] = {}, {}
        # A slot holds a variable's places, a constant or a call's result. These are for the cell that is all open.
        self._slots: list[Any] = [PLACE(OPEN)] * len(variables)
        self._constants: dict[tuple[type, Any], int] = {}
        self._penalties: dict[tuple[Expr, bool], int] = {}
        self._calls: dict[tuple[Function, int, int], int] = {}
        possible = [self._end(condition, True) for condition in conditions] or [self._constant(True)]
        self._results = [
            reduce(partial(self._call, np.logical_and), possible),
            *(self._end(number, False) for number in numbers),
        ]
        self._steps = self._allocated()

    @property
    def size(self) -> int:
        return len(self._steps)

    def possible(self, cells: Any) -> Any:
        """Where the conditions may all hold."""
        return np.broadcast_to(self._run(cells)[0], cells.shape[1])

    def floors(self, cells: Any) -> Any:
        """A row for each number, with its least value in each cell: infinite where a condition must fail."""
        floors = np.empty((len(self._results) - 1, cells.shape[1]))
        for start in range(0, cells.shape[1], _CELLS_AT_ONCE):
            some = slice(start, start + _CELLS_AT_ONCE)
            possible, *numbers = self._run(cells[:, some])
            for row, least in enumerate(numbers):
                floors[row, some] = np.where(possible, least, math.inf)
        return floors

    def _run(self, cells: Any) -> list[Any]:
        slots = self._slots.copy()
        slots[: len(cells)] = cells
        for function, a, b, result in self._steps:
            slots[result] = function(slots[a], slots[b])
        return [slots[result] for result in self._results]

    def _allocated(self) -> list[tuple[Function, int, int, int]]:
        """A result takes the slot of one that is no longer needed, which frees that array."""
        last_use = {slot: result for (_, *read), result in self._calls.items() for slot in read}
        home: dict[int, int] = {}
        free: list[int] = []
        steps = []
        for (function, a, b), result in self._calls.items():
            free += [
                home[x] for x in {a, b} if last_use[x] == result and x in home and x not in self._results
            ]
            home[result] = free.pop() if free else result
            steps.append((function, home.get(a, a), home.get(b, b), home[result]))
        self._results = [home.get(result, result) for result in self._results]
        return steps

    def _slot(self, value: Any) -> int:
        self._slots.append(value)
        return len(self._slots) - 1

    def _constant(self, value: Any) -> int:
        if (key := (type(value), value)) not in self._constants:
            self._constants[key] = self._slot(np.array(value))
        return self._constants[key]

    def _call(self, function: Function, a: int, b: int) -> int:
        if (key := (function, a, b)) not in self._calls:
            self._calls[key] = self._slot(function(self._slots[a], self._slots[b]))
        return self._calls[key]

    def _end(self, node: Expr, upper: bool) -> int:
        """For a condition, the lower end is where it is sure to hold, and the upper where it may."""
        slot = self._ends[upper].get(node)
        if slot is None:
            slot = self._declared(node, upper) if node.is_const else self._compute(node, upper)
            if (size := max(node.hi, -node.lo)) > _EXACT:
                if size > _LARGEST:
                    raise OverflowError
                slot = self._call(_outwards, slot, self._constant(_ROUNDING if upper else -_ROUNDING))
            # Products and quotients rely on declared signs, which may follow from more than the operands' bounds.
            if upper and (most := max(node.hi, -_EXACT)) <= _EXACT and self._slots[slot] > most:
                slot = self._call(np.minimum, slot, self._constant(float(most)))
            if not upper and (least := min(node.lo, _EXACT)) >= -_EXACT and self._slots[slot] < least:
                slot = self._call(np.maximum, slot, self._constant(float(least)))
            self._ends[upper][node] = slot
        return slot

    def _declared(self, node: Expr, upper: bool) -> int:
        end = node.hi if upper else node.lo
        return self._constant(bool(end) if node.sort == "bool" else float(end))

    def _table(self, node: Expr) -> Ends | None:
        is_small = self._spans.size(self._spans.mask(node)) <= _TABLE_CELLS
        return remembered(_tables, node, self._tabulate) if is_small else None

    def _look_up(self, table: Any, axes: Sequence[Expr]) -> int:
        call, index = self._call, self._rows[axes[0]]
        for var in axes[1:]:
            places = self._constant(PLACE(len(var.domain) + 1))
            index = call(np.add, call(np.multiply, index, places), self._rows[var])
        return call(look_up, self._slot(table), call(_widened, index, index))

    def _penalty(self, test: Expr, holds: bool) -> int:
        """Infinite where `test` cannot have this value, and else zero."""
        if (test, holds) not in self._penalties:
            function = _unless if holds else _if
            if table := self._table(test):
                slot = self._look_up(function(table.most if holds else table.least, None), table.axes)
            else:
                slot = self._call(function, end := self._end(test, holds), end)
            self._penalties[test, holds] = slot
        return self._penalties[test, holds]

    def _compute(self, node: Expr, upper: bool) -> int:
        op, args, end, call, lower = node.op, node.args, self._end, self._call, not upper
        if table := self._table(node):
            return self._look_up(table.most if upper else table.least, table.axes)
        if op in _RISING:
            return reduce(partial(call, _RISING[op]), [end(arg, upper) for arg in args])
        if op == "not":
            return self._not(end(args[0], lower))
        if op in ("var", "table", "xor") or args[-1].sort == "name":
            return self._declared(node, upper)
        a, b = args[-2:]
        outer = np.maximum if upper else np.minimum
        if op == "mul":
            if a.lo >= 0 and b.lo >= 0:
                product = call(np.multiply, end(a, upper), end(b, upper))
                if a.op != "div" or a.args[1] is not b or b.is_const:
                    return product
                # A number rounded to a unit stays near itself, however far the unit's own bounds lie apart.
                near = a.args[0] if upper else collected(a.args[0] - (b - 1))
                return call(np.minimum if upper else np.maximum, product, end(near, upper))
            corners = [call(np.multiply, end(a, x), end(b, y)) for x in (False, True) for y in (False, True)]
            return reduce(partial(call, outer), corners)
        if op == "div":
            if (simpler := monotone(node)) is not node:
                return end(simpler, upper)
            return call(_quotient, end(a, upper), end(b, lower))
        if op == "mod":
            return end(minimum(maximum(a - a // b * b, 0), b - 1), upper)
        if op == "sub":
            return call(np.subtract, end(a, upper), end(b, lower))
        if op == "select":
            # An infinite penalty puts a branch out of the running, which is quicker than `where`.
            penalised = np.subtract if upper else np.add
            x = call(penalised, end(a, upper), self._penalty(args[0], True))
            y = call(penalised, end(b, upper), self._penalty(args[0], False))
            return call(outer, x, y)
        if op in ("lt", "le"):
            return call(np.less if op == "lt" else np.less_equal, end(a, lower), end(b, upper))
        may = upper == (op == "eq")
        both = (call(np.less_equal, end(x, not may), end(y, may)) for x, y in ((a, b), (b, a)))
        equal = call(np.logical_and, *both)
        return equal if op == "eq" else self._not(equal)

    def _not(self, slot: int) -> int:
        return self._call(_negation, slot, slot)


def _widened(index: Any, _: Any) -> Any:
    return index.astype(np.intp)


def _negation(condition: Any, _: Any) -> Any:
    return ~condition


def _if(condition: Any, _: Any) -> Any:
    return np.where(condition, _ENDLESS, _NONE)


def _unless(condition: Any, _: Any) -> Any:
    return np.where(condition, _NONE, _ENDLESS)


def _quotient(a: Any, b: Any) -> Any:
    return np.floor(a / b)


def _outwards(end: Any, rounding: Any) -> Any:
    size = np.abs(end)
    return end if size.max(initial=0) < _EXACT else end + np.where(size >= _EXACT, size * rounding, 0)
