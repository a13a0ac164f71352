"""Interval arithmetic over arrays: bounds on an expression under many choices of a few of its variables."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from tileproof.constraints.expr import Expr, Scalar
from tileproof.constraints.sums import monotone

# Doubles divide several times faster than integers. Up to here they are exact; past it bounds round outwards.
_EXACT, _ROUNDING, _LARGEST = 2**52, 2.0**-50, 2**500
_CHOSEN, _OPEN, _LARGE = 1, 2, 4
_WORTH_DROPPING = 2048
_ONE_END = ("add", "sub", "min", "max", "div")
_RISING = {"add": np.add, "min": np.minimum, "max": np.maximum, "and": np.logical_and, "or": np.logical_or}


class Intervals:
    """`places` gives some variables as arrays of indices into their domains, which broadcast together.

    The other variables keep their whole domains. A declared bound past 2^500 raises `OverflowError`.
    """

    def __init__(self, places: Mapping[Expr, Any]) -> None:
        self._places = places
        self._codes: dict[str, int] = {}
        self._ends: tuple[dict[Expr, Any], dict[Expr, Any]] = {}, {}
        self._kinds: dict[Expr, int] = {}
        self._shared: set[Expr] = set()
        self._forced: dict[Expr, list[tuple[Any, Any]]] = {}
        """Where the assumptions leave a comparison or a variable one value, and that value."""

    def assume(self, conditions: Sequence[Expr]) -> None:
        """From now on, bounds need only hold where these do. Doing it again follows a chain one step further."""
        forced: dict[Expr, list[tuple[Any, Any]]] = {}
        for condition in conditions:
            self._force(condition, np.True_, forced)
        self._forced, self._ends, self._kinds, self._shared = forced, ({}, {}), {}, set()

    def _force(self, condition: Expr, where: Any, forced: dict[Expr, list[tuple[Any, Any]]]) -> None:
        op, args = condition.op, condition.args
        if op == "and":
            for arg in args:
                self._force(arg, where, forced)
        elif op == "or" and self._kind(condition) & _CHOSEN:
            for arg in (arg for arg in args if self._kinds[arg] & _OPEN):
                others = reduce(np.logical_or, [self.most(other) for other in args if other is not arg])
                if (alone := where & ~others).any():
                    self._force(arg, alone, forced)
        elif (
            op == "eq"
            and args[0].op == "var"
            and args[1].is_const
            and self._kind(args[0]) & ~_CHOSEN == _OPEN
        ):
            forced.setdefault(args[0], []).append((where, self.least(args[1])))
        elif op in ("eq", "ne", "lt", "le"):
            forced.setdefault(condition, []).append((where, np.True_))
            forced.setdefault(~condition, []).append((where, np.False_))

    def least(self, node: Expr) -> Any:
        """For a condition, where it is sure to hold."""
        return self._end(node, False)

    def most(self, node: Expr) -> Any:
        """For a condition, where it may hold."""
        return self._end(node, True)

    def _kind(self, node: Expr) -> int:
        """Whether it depends on `places`, whether its two ends may differ, and whether they are rounded."""
        kinds = self._kinds
        kind = 0 if node.op != "var" else _CHOSEN if node in self._places else _OPEN
        if node in self._forced:
            kind |= _CHOSEN | _OPEN
        reads_once = node.op in _ONE_END or (node.op == "mul" and min(arg.lo for arg in node.args) >= 0)
        for arg in node.args:
            if arg in kinds or not reads_once:
                self._shared.add(arg)
            kind |= (kinds[arg] if arg in kinds else self._kind(arg)) & ~_LARGE
            if arg.hi > _EXACT or arg.lo < -_EXACT:
                kind |= _OPEN | _LARGE
        if node.hi > _EXACT or node.lo < -_EXACT:
            kind |= _OPEN | _LARGE
            if max(node.hi, -node.lo) > _LARGEST:
                raise OverflowError
        kinds[node] = kind = kind | _OPEN if node.op == "xor" else kind
        return kind

    def _end(self, node: Expr, upper: bool) -> Any:
        end = self._ends[upper].get(node)
        if end is not None:
            return end
        kind = self._kinds[node] if node in self._kinds else self._kind(node)
        end = self._compute(node, upper) if kind & _CHOSEN else self._declared(node, upper)
        if kind & _LARGE and node.sort == "int":
            size = np.abs(end)
            slack = np.where(size >= _EXACT, size * _ROUNDING, 0)
            end = end + slack if upper else end - slack
        for where, value in self._forced.get(node, ()):
            end = np.where(where, value, end)
        # Keeping the arrays that are read only once would push the others out of the processor's cache.
        if end.size < _WORTH_DROPPING or node in self._shared:
            self._ends[upper][node] = end
            if not kind & _OPEN:
                self._ends[not upper][node] = end
        return end

    def _declared(self, node: Expr, upper: bool) -> Any:
        if node.sort == "name":
            return np.float64(self._code(node.payload) if node.op == "const" else math.inf if upper else -1)
        end = node.hi if upper else node.lo
        return np.bool_(end) if node.sort == "bool" else np.float64(end)

    def _code(self, value: Scalar) -> int:
        return self._codes.setdefault(value, len(self._codes)) if isinstance(value, str) else value

    def _compute(self, node: Expr, upper: bool) -> Any:
        op, args, end, lower = node.op, node.args, self._end, not upper
        if op in _RISING:
            return reduce(_RISING[op], [end(arg, upper) for arg in args])
        if op in ("var", "table"):
            var, values = (args[0], [result for _, result in node.payload]) if args else (node, node.domain)
            if var not in self._places:
                return self._declared(node, upper)
            return np.array([self._code(value) for value in values], float)[self._places[var]]
        if op == "not":
            return ~end(args[0], lower)
        a, b = args[-2:]
        if op == "mul" and a.lo >= 0 and b.lo >= 0:
            # Rounding outwards can pass zero, and two such ends would multiply to more than the least.
            both_open = lower and self._kinds[a] & self._kinds[b] & _OPEN
            return (np.maximum(end(a, upper), 0) if both_open else end(a, upper)) * end(b, upper)
        if op == "div":
            if self._kinds[b] & _OPEN and (simpler := monotone(node)) is not node:
                return end(simpler, upper)
            divisor = np.maximum(end(b, lower), 1) if self._kinds[b] & _OPEN else end(b, lower)
            quotient = np.floor((dividend := end(a, upper)) / divisor)
            if a.hi <= _EXACT:
                return quotient
            slack = (dividend >= _EXACT) * 2
            return quotient + slack if upper else np.maximum(quotient - slack, 0)
        if op == "sub":
            return end(a, upper) - end(b, lower)
        outer = np.maximum if upper else np.minimum
        if op == "mul":
            return reduce(
                outer, [end(a, one) * end(b, two) for one in (False, True) for two in (False, True)]
            )
        if op == "select":
            sure, possible, x, y = end(args[0], False), end(args[0], True), end(a, upper), end(b, upper)
            if sure is possible:
                return np.where(sure, x, y)
            either = outer(x, y)
            return np.where(sure, x, np.where(possible, either, y)) if sure.ndim or possible.ndim else either
        if op == "lt":
            return end(a, lower) < end(b, upper)
        if op == "le":
            return end(a, lower) <= end(b, upper)
        if op in ("eq", "ne"):
            may = upper == (op == "eq")
            equal = (end(a, not may) <= end(b, may)) & (end(b, not may) <= end(a, may))
            return equal if op == "eq" else ~equal
        if op == "mod" and not self._kinds[node] & _OPEN:
            return end(a, upper) - np.floor(end(a, upper) / end(b, upper)) * end(b, upper)
        return self._declared(node, upper)
