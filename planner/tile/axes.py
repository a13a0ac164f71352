"""How a tile's rows, columns and depth run along the axes of a formula."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from tileproof.constraints.expr import TRUE, Expr, ExprLike, all_of, ceil_div, lift, maximum
from tileproof.constraints.families.banks import by_case
from tileproof.planner.ir.builder import Builder
from tileproof.planner.operations.formulas.contraction import Dim

_ZERO, _ONE = lift(0), lift(1)


def name_of(dim: Dim) -> str:
    return "*".join(dim)


def digits(index: Expr, extents: Sequence[Expr]) -> list[Expr]:
    """Outermost first. That one is not wrapped, so an index past the end gives a digit past its extent."""
    found = []
    for extent in extents[:0:-1]:
        found.append(index % maximum(extent, 1))
        index //= maximum(extent, 1)
    return [index, *found[::-1]] if extents else []


@dataclass(frozen=True, eq=False)
class Position:
    """The value of each axis, and of each dim under its `name_of`; and whether that is within its extent."""

    at: Mapping[str, Expr] = field(default_factory=dict)
    inside: Mapping[str, Expr] = field(default_factory=dict)

    def __or__(self, other: Position) -> Position:
        return Position({**self.at, **other.at}, {**self.inside, **other.inside})

    def is_within(self, axes: Axes) -> Expr:
        return all_of(*(self.inside[name] for name in sorted(axes.names)))


@dataclass(frozen=True, eq=False)
class Axes:
    """One side of a tile. Along several dims it is a box, and indices count box by box, as if it had one."""

    dims: tuple[Dim, ...]
    lengths: Mapping[str, Expr]
    """Of the formula's axes."""
    box: tuple[Expr, ...]
    tile: Expr
    """The product of `box`."""
    blocks: Expr = _ONE
    """Of a cluster, side by side."""
    in_step: bool = True
    """Tiles start at multiples of their size."""
    is_flat: bool = False
    """In every schedule, a tile lies along the innermost dim."""

    @staticmethod
    def whole(dims: Sequence[Dim], lengths: Mapping[str, Expr]) -> Axes:
        """With one element to a tile."""
        return Axes(tuple(dims), lengths, (_ONE,) * len(dims), _ONE)

    @cached_property
    def extents(self) -> tuple[Expr, ...]:
        return tuple(math.prod((self.lengths[axis] for axis in dim), start=_ONE) for dim in self.dims)

    @cached_property
    def counts(self) -> list[Expr]:
        return [maximum(ceil_div(*pair), 1) for pair in zip(self.extents, self.box, strict=True)]

    @property
    def is_box(self) -> bool:
        return len(self.dims) > 1

    @property
    def is_free_box(self) -> bool:
        """Whether a tile can reach along other dims than the innermost."""
        return self.is_box and not self.is_flat

    @cached_property
    def size(self) -> Expr:
        """Where its indices end."""
        if not self.is_box:
            return math.prod(self.extents, start=_ONE)
        tiles = math.prod(self.counts, start=_ONE)
        return (tiles if self.is_flat or self.tile.is_const else maximum(tiles, self._fewest)) * self.tile

    @property
    def _fewest(self) -> Expr:
        """At most the tiles of any box of a size. It changes no value, but bounds one before the box is chosen."""
        least = {1: 1}
        for extent, side in zip(self.extents, self.box, strict=True):
            grown: dict[int, int] = {}
            for (size, count), more in itertools.product(least.items(), side.domain):
                tiles = count * -(-extent.lo // more)
                grown[size * more] = min(tiles, grown.get(size * more, tiles))
            least = grown
        by_size = by_case(
            [(self.tile == size, count) for size, count in least.items() if size <= self.tile.hi], 1
        )
        if all(extent.is_const for extent in self.extents):
            return by_size
        return ceil_div(math.prod(self.extents, start=_ONE), self.tile)

    @cached_property
    def names(self) -> set[str]:
        return {name for dim in self.dims for name in (*dim, name_of(dim))}

    @property
    def sides(self) -> dict[str, Expr]:
        return dict(zip(map(name_of, self.dims), self.box, strict=True))

    @property
    def innermost(self) -> str:
        return name_of(self.dims[-1])

    @property
    def run(self) -> int:
        """Aligned runs of this many indices lie along the innermost dim. Zero stands for any number."""
        return int(self.box[-1]) if self.is_box else 0

    def part(self, count: int) -> dict[str, int]:
        """The box of so many consecutive indices."""
        sides = {}
        for dim, side in zip(self.dims[::-1], self.box[::-1], strict=True):
            sides[name_of(dim)] = min(count, int(side)) if dim is not self.dims[0] else count
            count //= sides[name_of(dim)]
        return sides

    def corner(self, k: Builder, start: Expr) -> tuple[Expr, ...]:
        """Along each dim, of the tile that starts at this index."""
        if not self.is_box:
            return (start,) * len(self.dims)
        numbers = digits(start // self.tile, self.counts)
        return tuple(
            k.let(f"first_{dim[0]}", n * side)
            for dim, n, side in zip(self.dims, numbers, self.box, strict=True)
        )

    def position(self, corner: tuple[Expr, ...] | None, offset: Expr) -> Position:
        """Of an index of the tile at `corner`. Without a corner, of any index."""
        if corner is None:
            within = offset % self.tile if self.is_box else offset
            numbers = digits(offset // self.tile, self.counts) if self.is_box else [_ZERO]
            return self.masked.position(
                tuple(n * side for n, side in zip(numbers, self.box, strict=True)), within
            )
        at, inside = dict[str, Expr](), dict[str, Expr]()
        sides = zip(self.dims, self.extents, corner, digits(offset, self.box), self._ragged, strict=True)
        for dim, extent, first, step, ragged in sides:
            members = digits(maximum(first + step, 0), [self.lengths[axis] for axis in dim])
            found = {**dict(zip(dim, members, strict=True)), name_of(dim): first + step}
            at |= found
            inside |= dict.fromkeys(found, first + step < extent if ragged else TRUE)
        return Position(at, inside)

    @cached_property
    def masked(self) -> Axes:
        return replace(self, in_step=False)

    @cached_property
    def _ragged(self) -> list[bool]:
        found = [extent.factor % int(side) != 0 for extent, side in zip(self.extents, self.box, strict=True)]
        if found:
            found[0] |= not self.in_step or self.size.factor % int(self.tile * self.blocks) != 0
        return found

    def entry(self, k: Builder, index: Expr) -> Position:
        """Of one index, where a tile is one element."""
        return self.position(self.corner(k, index), _ZERO)

    def index(self, position: Position) -> Expr:
        """The other way round."""
        index = _ZERO
        for dim, extent in zip(self.dims, self.extents, strict=True):
            index = index * extent + position.at[name_of(dim)]
        return index


@dataclass(frozen=True, eq=False)
class Frame:
    """Where each (row, column) of a tile, or of a piece of it, is in the formula."""

    fixed: Position
    axes: tuple[Axes, Axes]
    corners: tuple[tuple[Expr, ...] | None, tuple[Expr, ...] | None] = (None, None)
    origin: tuple[Expr, Expr] = (_ZERO, _ZERO)

    def __call__(self, row: ExprLike, col: ExprLike) -> Position:
        rows, cols = (
            axes.position(corner, first + offset)
            for axes, corner, first, offset in zip(
                self.axes, self.corners, self.origin, (row, col), strict=True
            )
        )
        return self.fixed | rows | cols

    def shifted(self, row: ExprLike, col: ExprLike) -> Frame:
        return replace(self, origin=(self.origin[0] + row, self.origin[1] + col))

    def transposed(self) -> Frame:
        return Frame(self.fixed, self.axes[::-1], self.corners[::-1], self.origin[::-1])

    def aligned(self, side: int) -> int:
        """What the position of its first row (side 0) or column along the innermost dim is a multiple of."""
        corner = self.corners[side]
        return math.gcd(corner[-1].factor if corner else 0, self.origin[side].factor, self.axes[side].run)
