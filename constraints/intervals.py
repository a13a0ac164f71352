"""Interval arithmetic over arrays: bounds on an expression under many choices of a few of its variables."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from tileproof.constraints.expr import Expr, Scalar

# Doubles divide several times faster than integers. Up to here they are exact; past it bounds round outwards.
_EXACT, _ROUNDING, _LARGEST = 2**52, 2.0**-50, 2**500
_CHOSEN, _OPEN, _LARGE = 1, 2, 4
_RISING = {"add": np.add, "min": np.minimum, "max": np.maximum, "and": np.logical_and, "or": np.logical_or}


class Intervals:
    """`places` gives some variables as arrays of indices into their domains, which broadcast together.

    The other variables keep their whole domains. `OverflowError` is raised for bounds past a double's range.
    """

    def __init__(self, places: Mapping[Expr, Any]) -> None:
        self._places = places
        self._codes: dict[str, int] = {}
        self._ends: tuple[dict[Expr, Any], dict[Expr, Any]] = {}, {}
        self._kinds: dict[Expr, int] = {}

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
        for arg in node.args:
            kind |= (kinds[arg] if arg in kinds else self._kind(arg)) & ~_LARGE
            if arg.hi > _EXACT or arg.lo < -_EXACT:
                kind |= _OPEN | _LARGE
        if node.hi > _EXACT or node.lo < -_EXACT:
            if max(node.hi, -node.lo) > _LARGEST:
                raise OverflowError
            kind |= _OPEN | _LARGE
        kinds[node] = kind = kind | _OPEN if node.op == "xor" else kind
        return kind

    def _end(self, node: Expr, upper: bool) -> Any:
        end = self._ends[upper].get(node)
        if end is not None:
            return end
        kind = self._kinds[node] if node in self._kinds else self._kind(node)
        end = self._compute(node, upper) if kind & _CHOSEN else self._declared(node, upper)
        if kind & _LARGE and node.sort == "int":
            slack = np.floor(np.abs(end) * _ROUNDING + (np.abs(end) >= _EXACT) + (node.op == "div"))
            end = end + slack if upper else end - slack
            end = end if node.lo < 0 else np.maximum(end, min(node.lo, 1))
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

    def _chosen(self, var: Expr, values: Sequence[Scalar]) -> Any:
        return np.array([self._code(value) for value in values], float)[self._places[var]]

    def _compute(self, node: Expr, upper: bool) -> Any:
        op, args, end, lower = node.op, node.args, self._end, not upper
        if op in _RISING:
            return reduce(_RISING[op], [end(arg, upper) for arg in args])
        if op == "var":
            return self._chosen(node, node.domain)
        if op == "table":
            return self._chosen(args[0], [result for _, result in node.payload])
        if op == "not":
            return ~end(args[0], lower)
        a, b = args[-2:]
        if op == "mul" and a.lo >= 0 and b.lo >= 0:
            return end(a, upper) * end(b, upper)
        if op == "div":
            return np.floor(end(a, upper) / end(b, lower))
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
