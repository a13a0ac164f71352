"""A tile's view of a global tensor, masked where the tile can overhang it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tileproof.constraints.expr import TRUE, Expr, ExprLike, lift
from tileproof.planner.ir.builder import Builder, RegisterArray
from tileproof.planner.ir.memory import Address, Tensor


class Box(NamedTuple):
    """What a tensor map takes of each axis."""

    sides: tuple[int, ...]
    steps: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class Window:
    """The part of a tensor that starts at `origin`. Its last two axes are a tile's rows and columns.

    A tile that cannot overhang an axis is not `ragged` there, and needs no mask.
    """

    tensor: Tensor
    origin: tuple[Expr, ...]
    ragged_rows: bool = True
    ragged_cols: bool = True

    @staticmethod
    def stepping(tensor: Tensor, origin: Sequence[Expr], reach: Sequence[Expr]) -> "Window":
        """One of the windows that cover the last two axes in steps of `reach`."""
        ragged = (size.factor % int(step) != 0 for size, step in zip(tensor.shape[-2:], reach, strict=True))
        return Window(tensor, tuple(origin), *ragged)

    def shifted(self, row: ExprLike, col: ExprLike) -> "Window":
        return replace(self, origin=(*self.origin[:-2], self.origin[-2] + row, self.origin[-1] + col))

    @property
    def first_row(self) -> Expr:
        return self.origin[-2]

    def coords(self, row: ExprLike, col: ExprLike) -> tuple[Expr, ...]:
        return (*self.origin[:-2], self.origin[-2] + row, self.origin[-1] + col)

    def at(self, row: ExprLike, col: ExprLike) -> Address:
        return self.tensor[self.coords(row, col)]

    def holds(self, row: ExprLike, col: ExprLike) -> Expr:
        *_, at_row, at_col = self.coords(row, col)
        inside = at_row < self.tensor.shape[-2] if self.ragged_rows else TRUE
        return inside & (at_col < self.tensor.shape[-1]) if self.ragged_cols else inside

    def cuts(self, vector: int) -> bool:
        """Whether the end of a row can fall inside a vector."""
        return self.tensor.shape[-1].factor % vector != 0

    def load(self, k: Builder, held: RegisterArray, start: Expr, row: Expr, col: Expr, vector: int) -> None:
        """Loads into registers, with zeros outside the tensor; a vector that a row's end cuts goes one by one."""
        whole = self.holds(row, col + (vector - 1) if self.cuts(vector) else col)
        k.load(held.part(start, vector), self.at(row, col), whole)
        if self.cuts(vector):
            with k.when(~whole):
                self.load_cut(k, held, start, row, col, vector)

    def load_cut(
        self, k: Builder, held: RegisterArray, start: ExprLike, row: Expr, col: Expr, vector: int
    ) -> None:
        with k.unrolled("e", vector - 1) as e:
            k.load(held.part(e + lift(start), 1), self.at(row, e + col), self.holds(row, e + col))
