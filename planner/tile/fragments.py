"""Register fragments, addressed through instruction layouts."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from tileproof.constraints.expr import Expr, ExprLike, lift
from tileproof.constraints.layout import Layout
from tileproof.planner.ir.builder import Builder, RegisterArray
from tileproof.planner.ir.program import WARP
from tileproof.planner.ir.values import Value, pack
from tileproof.planner.tile.fields import known
from tileproof.planner.tile.tiles import ATOM_ROWS, SharedTile
from tileproof.targets.dtypes import itemsize

Finish: TypeAlias = Callable[[Expr], Value]
"""The final f32 or i32 value of an accumulator register, by its index."""


@dataclass(frozen=True, eq=False)
class Piecewise:
    """A `Finish` that loads what it needs for `count` registers from `first` on, unless it has the `whole`."""

    piece: Callable[[Expr, int], Finish]
    whole: bool = False

    @staticmethod
    def of(finish: "Finish | Piecewise") -> "Piecewise":
        return finish if isinstance(finish, Piecewise) else Piecewise(lambda first, count: finish, True)


@dataclass(frozen=True, eq=False)
class Packed:
    """A `Finish` whose values have their final type already."""

    array: RegisterArray

    def __call__(self, index: Expr) -> Value:
        return self.array[index].to("f32")


@dataclass(frozen=True, eq=False)
class Accumulator:
    """This thread's share of a tile whose corner is (`row`, `col`) of the block tile."""

    array: RegisterArray
    layout: Layout
    lane: Expr
    """The thread's lane in `layout`: within its warp, or its warpgroup."""
    row: Expr
    col: Expr

    def position(self, register: ExprLike) -> tuple[Expr, Expr]:
        row, col = self.layout(self.lane, lift(register))
        return self.row + row, self.col + col

    @property
    def warp_corner(self) -> tuple[Expr, Expr]:
        row, col = self.layout(self.lane // WARP * WARP, 0)
        return self.row + row, self.col + col

    @property
    def is_transposed(self) -> bool:
        """Whether its warps lie side by side, as those of a swapped wgmma do."""
        return self.layout.lanes > WARP and self.layout(WARP, 0)[1] > 0

    @property
    def run(self) -> int:
        """How many consecutive registers hold consecutive columns."""
        first = self.layout.register[0]
        return first.extent if (first.row, first.col) == (0, 1) else 1


def _matrix_origin(
    layout: Layout, first: Expr, lane: Expr, matrices: int, per_word: int
) -> tuple[Expr, Expr]:
    """The corner of the 8-row matrix whose row this lane gives to an ldmatrix or stmatrix at register `first`."""
    row, col = layout(0, first)
    down, across = layout(0, lane // ATOM_ROWS % matrices * per_word)
    return lift(row + down), lift(col + across)


def converted(k: Builder, dtype: str, finish: Finish, first: Expr, count: int) -> RegisterArray:
    """`count` finished values from register `first` on, packed as `dtype`."""
    result = k.registers("result", dtype, count)
    per_word = 4 // itemsize(dtype)
    if per_word == 1 or count % per_word:
        if per_word > 1:
            result.fill(0)
        with k.unrolled("e", count) as e:
            result[e] = finish(first + e).to(dtype)
    else:
        with k.unrolled("word", count // per_word) as word:
            if isinstance(finish, Packed):
                result.view("u32")[word] = finish.array.view("u32")[first // per_word + word]
            else:
                values = [finish(first + word * per_word + e) for e in range(per_word)]
                result.view("u32")[word] = pack(dtype, *values)
    return result


def load_operand(
    target: RegisterArray, layout: Layout, tile: SharedTile, slot: ExprLike, mn: ExprLike, depth: ExprLike
) -> None:
    """Loads an mma operand whose `layout` is over (m or n, k) and whose corner is (`mn`, `depth`).

    ldmatrix can transpose 16-bit elements only, so other types stored M- or N-major go one by one.
    """
    k, k_major = tile.k, known(tile.k_major)
    if not k_major and tile.size != 2:
        with k.unrolled("e", layout.registers) as e:
            row, col = layout(k.lane, e)
            k.load(target.part(e, 1), tile.at(slot, depth + col, mn + row))
        return
    per_word = 4 // tile.size
    matrices = next(count for count in (4, 2, 1) if target.registers.words % count == 0)
    with k.unrolled("e", layout.registers, step=matrices * per_word) as e:
        row, col = _matrix_origin(layout, e, k.lane, matrices, per_word)
        outer, inner = tile.place(row + mn, col + depth)
        source = tile.at(slot, k.let("row", outer + k.lane % ATOM_ROWS), k.let("col", inner))
        k.load_matrix(target.part(e, matrices * per_word), source, transpose=not k_major)


def store_fragments(
    acc: Accumulator, finish: Finish, first: Expr, count: int, tile: SharedTile, slot: Expr, top: ExprLike = 0
) -> None:
    """A warp stores `count` of its registers from `first` on, as the piece of `tile` that starts at row `top`."""
    k = tile.k
    by_matrix = tile.t.target.has("stmatrix") and tile.size == 2
    matrices = 2 if int(tile.cols) % 16 else 4  # four lie side by side, and must not wrap to the rows below
    width = 2 * matrices if by_matrix else acc.run
    store = partial(k.store_matrix, transpose=acc.is_transposed) if by_matrix else k.store
    left = acc.layout(acc.lane // WARP * WARP, 0)[1]
    with k.unrolled("i", count, step=width) as i:
        result = converted(k, tile.dtype, finish, first + i, width).part()
        row, col = _matrix_origin(acc.layout, i, k.lane, matrices, 2) if by_matrix else acc.layout(k.lane, i)
        row = lift(top) + row + (k.lane % ATOM_ROWS if by_matrix else 0)
        store(tile.at(slot, k.let("row", row), k.let("col", left + col)), result)
