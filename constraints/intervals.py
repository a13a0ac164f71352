"""Interval arithmetic over a grid: bounds on an expression for each combination of a few variables' values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from tileproof.constraints.expr import Expr, Scalar

# Doubles divide several times faster than integers. Up to here they are exact; past it bounds round outwards.
_EXACT, _ROUNDING, _LARGEST = 2**52, 2.0**-50, 2**500


class Intervals:
    """Each of `axes` is an axis of the results, which broadcast. Other variables keep their whole domains."""

    def __init__(self, axes: Sequence[Expr]) -> None:
        self._places = {var: place for place, var in enumerate(axes)}
        self._codes: dict[str, float] = {}
        self._ends: tuple[dict[Expr, Any], dict[Expr, Any]] = {}, {}
        self._kinds: dict[Expr, int] = {}

    def least(self, node: Expr) -> Any:
        """For a condition, where it is sure to hold."""
        return self._end(node, False)

    def most(self, node: Expr) -> Any:
        """For a condition, where it may hold."""
        return self._end(node, True)

    def _kind(self, node: Expr) -> int:
        """Bit 0 if it depends on an axis, and bit 1 if its two ends may differ."""
        kind = self._kinds.get(node)
        if kind is None:
            kind = 0 if node.op != "var" else 1 if node in self._places else 2
            for arg in node.args:
                kind |= self._kind(arg)
            if node.hi > _EXACT or node.lo < -_EXACT or node.op in ("xor", "lookup"):
                kind |= 2
            self._kinds[node] = kind
        return kind

    def _end(self, node: Expr, upper: bool) -> Any:
        kind = self._kind(node)
        upper = upper and kind > 1
        known = self._ends[upper]
        end = known.get(node)
        if end is None:
            size = max(node.hi, -node.lo, *[max(arg.hi, -arg.lo) for arg in node.args])
            if size > _LARGEST:
                raise OverflowError
            end = self._compute(node, upper) if kind & 1 else None
            if end is None:
                end = self._declared(node, upper)
            if size > _EXACT and node.sort == "int":
                slack = np.floor(np.abs(end) * _ROUNDING) + 1
                end = end + slack if upper else end - slack
                end = end if node.lo < 0 else np.maximum(end, min(node.lo, 1))
            known[node] = end
        return end

    def _declared(self, node: Expr, upper: bool) -> Any:
        if node.sort == "name":
            return np.float64(self._code(node.payload) if node.op == "const" else math.inf if upper else -1)
        end = node.hi if upper else node.lo
        return np.bool_(end) if node.sort == "bool" else np.float64(end)

    def _code(self, value: Scalar) -> float:
        return self._codes.setdefault(value, float(len(self._codes))) if isinstance(value, str) else float(value)

    def _along(self, var: Expr, values: Sequence[Scalar]) -> Any:
        after = len(self._places) - self._places[var] - 1
        return np.array([self._code(value) for value in values]).reshape((-1,) + (1,) * after)

    def _compute(self, node: Expr, upper: bool) -> Any:
        op, args, end, lower = node.op, node.args, self._end, not upper
        if op == "var":
            return self._along(node, node.domain)
        if op == "table":
            return self._along(args[0], [result for _, result in node.payload])
        if op == "not":
            return ~end(args[0], lower)
        if op in ("and", "or"):
            return reduce(np.logical_and if op == "and" else np.logical_or, [end(arg, upper) for arg in args])
        a, b = args[-2:]
        outer = np.maximum if upper else np.minimum
        if op == "add":
            return end(a, upper) + end(b, upper)
        if op == "sub":
            return end(a, upper) - end(b, lower)
        if op == "mul" and a.lo >= 0 and b.lo >= 0:
            return end(a, upper) * end(b, upper)
        if op == "mul":
            return reduce(outer, [end(a, one) * end(b, other) for one in (False, True) for other in (False, True)])
        if op == "div":
            return np.floor(end(a, upper) / end(b, lower))
        if op in ("min", "max"):
            return (np.minimum if op == "min" else np.maximum)(end(a, upper), end(b, upper))
        if op == "select":
            test, either = args[0], outer(end(a, upper), end(b, upper))
            if not self._kind(test) & 1:
                return either
            return np.where(end(test, False), end(a, upper), np.where(end(test, True), either, end(b, upper)))
        if op == "lt":
            return end(a, lower) < end(b, upper)
        if op == "le":
            return end(a, lower) <= end(b, upper)
        if op in ("eq", "ne"):
            can = upper == (op == "eq")
            equal = (end(a, not can) <= end(b, can)) & (end(b, not can) <= end(a, can))
            return equal if op == "eq" else ~equal
        if op == "mod" and self._kind(node) == 1:
            return end(a, False) % end(b, False)
        return None
