"""Cells, and the exact bounds of an expression of a few variables in each of them.

A cell chooses some variables and leaves the others open. Many cells are the columns of an array with a row for each
variable, which holds the place of its value.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from tileproof.constraints.expr import Expr
from tileproof.constraints.tabulate import Tabulator

OPEN = 0
"""The place of a variable that is not chosen. Its values have the places from 1."""
PLACE = np.int16
"""It also holds an index into a table."""


class Ends(NamedTuple):
    axes: tuple[Expr, ...]
    """By name, so that tables over the same variables share their index."""
    least: Any
    most: Any


def ends_of(tabulate: Tabulator, node: Expr) -> Ends | None:
    table = tabulate(node)
    if table is None or not table.keys:
        return None
    axes = [tabulate.variables[key] for key in table.keys]
    by_name = sorted(range(len(axes)), key=lambda at: axes[at].name)
    least = most = table.cells.transpose(by_name).astype(bool if node.sort == "bool" else float)
    for axis in range(len(axes)):
        least = np.concatenate((np.minimum.reduce(least, axis, keepdims=True), least), axis)
        most = np.concatenate((np.maximum.reduce(most, axis, keepdims=True), most), axis)
    return Ends(tuple(axes[at] for at in by_name), np.ascontiguousarray(least), np.ascontiguousarray(most))


def look_up(table: Any, index: Any) -> Any:
    return table.take(index, None, None, "wrap")  # the quickest mode


class Spans:
    """How large the table over some variables is, open places included."""

    def __init__(self, variables: list[Expr]) -> None:
        self._places = [len(var.domain) + 1 for var in variables]
        self._masks = {var: 1 << row for row, var in enumerate(variables)}
        self._unlisted = 1 << len(variables)
        self._sizes: dict[int, float] = {0: 1}

    def mask(self, node: Expr) -> int:
        """A bit for each of its variables."""
        mask = self._masks.get(node)
        if mask is None:
            mask = self._unlisted if node.op == "var" else 0
            for arg in node.args:
                mask |= self.mask(arg)
            self._masks[node] = mask
        return mask

    def size(self, mask: int) -> float:
        if mask >= self._unlisted:
            return np.inf
        if mask not in self._sizes:
            row = mask.bit_length() - 1
            self._sizes[mask] = self.size(mask ^ 1 << row) * self._places[row]
        return self._sizes[mask]
