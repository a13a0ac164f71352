"""A formula's arrays as a kernel addresses them: with their axes in memory order, and merged where they nest."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from tileproof.constraints.expr import TRUE, Expr, ExprLike, all_of, lift, maximum
from tileproof.planner.operations.formulas.arrays import NamedArray
from tileproof.planner.operations.formulas.contraction import Contraction, nested
from tileproof.planner.operations.formulas.notation import Read, Subscript, reads
from tileproof.planner.tile.axes import Axes, Frame, Position, name_of
from tileproof.planner.tile.program import GlobalTensor, TileProgram
from tileproof.planner.tile.windows import Box, Window

_TMA_AXES = 5
_TMA_STEP = 8
_TMA_COORDINATES = 2**30  # leaves room for the tiles that overhang


@dataclass(frozen=True, eq=False)
class View:
    """One way in which a formula reads or writes a tensor. Its subscripts name axes, or whole dims."""

    tensor: GlobalTensor
    subscripts: tuple[Subscript, ...]
    lengths: Mapping[str, Expr]
    """Of what they name."""
    dtype: str
    packing: int = 1

    @property
    def names(self) -> set[str]:
        return {axis for at in self.subscripts for axis in at.axes}

    @property
    def extents(self) -> tuple[Expr, ...]:
        """In elements."""
        return (*self.tensor.shape[:-1], self.tensor.shape[-1] * self.packing)

    def runs_along(self, axes: Axes) -> bool:
        """Whether neighbours along the innermost dim are neighbours in memory, with no padding to read."""
        *outer, last = self.subscripts
        if not axes.dims or last.axis != axes.innermost or not self._is_whole(-1):
            return False
        return not any({*axes.dims[-1], axes.innermost} & set(at.axes) for at in outer)

    def ends_with(self, axes: Axes) -> bool:
        """Whether the innermost dim is one of the tensor's axes, no more and no less."""
        return any(
            at.axis == axes.innermost and self._is_whole(axis) for axis, at in enumerate(self.subscripts)
        )

    @property
    def pitch(self) -> Expr:
        """The start of every row is a multiple of this many stored elements."""
        shape, strides = self.tensor.shape, self.tensor.strides
        nests = [strides[axis - 1] is shape[axis] * strides[axis] for axis in range(1, len(shape) - 1)]
        own = [step for step, nest in zip(strides[:-1], (*nests, False), strict=False) if not nest] or shape[
            -1:
        ]
        return own[0] if len(own) == 1 else lift(math.gcd(*(stride.factor for stride in own)))

    def coords(self, position: Position) -> tuple[Expr, ...]:
        *outer, last = self.elements(position)
        return (*outer, maximum(last, 0) // self.packing if self.packing > 1 else last)

    def elements(self, position: Position) -> list[Expr]:
        return [lift(at.at(position.at)) for at in self.subscripts]

    def holds(self, position: Position) -> Expr:
        tests = [position.inside[name] for at in self.subscripts for name in at.axes]
        for axis, (coord, extent) in enumerate(zip(self.elements(position), self.extents, strict=True)):
            low, high = self._reach(axis)
            if not self._is_whole(axis):
                tests += [
                    coord >= 0 if low.lo < 0 else TRUE,
                    coord < extent if (extent - high).lo <= 0 else TRUE,
                ]
        return all_of(*tests)

    def is_boxed(self, outer: Axes, inner: Axes) -> bool:
        """Whether a tile whose rows run along `outer` is one of TMA's boxes."""
        wanted = [name_of(dim) for dim in outer.dims]
        found = [
            term for at in self.subscripts[:-1] if at.divisor == 1 for term in at.terms if term[0] in wanted
        ]
        places = [at for at in self.subscripts if outer.names & set(at.axes)]
        return (
            self.runs_along(inner)
            and not inner.is_free_box
            and len(self.subscripts) <= _TMA_AXES
            and [name for name, _ in found] == wanted
            and len(places) == len(wanted)
            and all(1 <= step <= _TMA_STEP for _, step in found)
            and all(
                self._is_whole(axis)
                or all(max(-end.lo, end.hi) < _TMA_COORDINATES for end in self._reach(axis))
                for axis in range(len(self.subscripts))
            )
        )

    def steps(self, outer: Axes) -> dict[str, int]:
        """How far the tensor's subscript moves with each of these dims."""
        return {name: step for at in self.subscripts for name, step in at.terms if name in outer.names}

    def box(self, outer: Axes, rows: int, cols: int) -> Box:
        sides, steps = outer.part(rows), self.steps(outer)
        along = [next((name for name in at.axes if name in sides), "") for at in self.subscripts[:-1]]
        skips = (*(steps[name] if sides.get(name, 1) > 1 else 1 for name in along), 1)
        return Box((*(sides.get(name, 1) for name in along), cols), skips if max(skips) > 1 else ())

    def window(self, frame: Frame, guard: Callable[[Position], Expr] | None = None) -> ViewWindow:
        return ViewWindow(self.tensor.ir, (), view=self, frame=frame, guard=guard)

    def _is_whole(self, axis: int) -> bool:
        at, extent = self.subscripts[axis], self.extents[axis]
        length = self.lengths.get(at.axis or "")
        return length is not None and (extent is length or self.tensor.shape[axis] is length // self.packing)

    def _reach(self, axis: int) -> tuple[Expr, Expr]:
        """The least and the greatest value of a subscript."""
        at = self.subscripts[axis]
        low, high = (
            lift(at.at({name: (self.lengths[name] - 1) * int(step * sign > 0) for name, step in at.terms}))
            for sign in (-1, 1)
        )
        return low, high


@dataclass(frozen=True, eq=False, kw_only=True)
class ViewWindow(Window):
    """Its columns count stored elements."""

    view: View
    frame: Frame
    guard: Callable[[Position], Expr] | None

    def _position(self, row: ExprLike, col: ExprLike) -> Position:
        return self.frame(row, lift(col) * self.view.packing)

    def shifted(self, row: ExprLike, col: ExprLike) -> ViewWindow:
        return replace(self, frame=self.frame.shifted(row, lift(col) * self.view.packing))

    @property
    def first_row(self) -> Expr:
        return self._position(0, 0).at[self.frame.axes[0].innermost]

    def coords(self, row: ExprLike, col: ExprLike) -> tuple[Expr, ...]:
        return self.view.coords(self._position(row, col))

    def holds(self, row: ExprLike, col: ExprLike) -> Expr:
        position = self._position(row, col)
        if self.tensor.role == "input":
            return self.view.holds(position)
        return all_of(*position.inside.values(), self.guard(position) if self.guard else TRUE)


def declare_views(t: TileProgram, c: Contraction) -> dict[Read, View]:
    """Declares each array that the formula names. Whatever reads one in vectors raises its alignment."""
    dims = [*c.batch, *c.rows, *c.cols, *c.summed, *([(c.groups.axis,)] if c.groups else [])]
    lengths = {**c.extents, **{name_of(dim): c.extent(dim) for dim in dims}}
    moving, views = {axis for dim in dims for axis in dim}, {}
    for name, array in c.arrays.items():
        uses = [read for read in reads(c.formula.value, c.formula.out) if read.tensor == name]
        along = [
            [
                replace(at, terms=tuple(term for term in at.terms if term[0] in moving))
                for at in read.subscripts
            ]
            for read in uses
        ]
        shape, dropped = list(array.shape), set[int]()
        for dim in (dim for dim in dims if len(dim) > 1 and uses):
            merged, *others = (nested(read, dim, c.extents, c.arrays) for read in uses)
            if merged and all(other == merged for other in others):
                shape[merged[-1]] = c.extent(dim)
                dropped.update(merged[:-1])
                for subscripts in along:
                    subscripts[merged[-1]] = Subscript.of(name_of(dim))
        for axis, extent in enumerate(shape):
            if uses and extent.hi == 1 and all(subscripts[axis] == Subscript() for subscripts in along):
                dropped.add(axis)
        order = [axis for axis in array.order if axis not in dropped]
        tensor = _declare(t, array, array is c.out, shape, order)
        for read, subscripts in zip(uses, along, strict=True):
            kept = (*(subscripts[axis] for axis in order), Subscript())[: len(tensor.shape)]
            views[read] = View(tensor, kept, lengths, array.dtype, array.packing)
    return views


def _declare(
    t: TileProgram, array: NamedArray, is_output: bool, shape: Sequence[Expr], order: Sequence[int]
) -> GlobalTensor:
    spec = array.spec(is_output)
    axes = [
        (extent, spec.strides[axis]) for axis, extent in enumerate((*shape[:-1], shape[-1] // array.packing))
    ]
    axes = [axes[axis] for axis in order]
    if not axes or axes[-1][1] is not lift(1):  # an access runs along the last axis
        axes.append((lift(1), lift(1)))
    extents, strides = zip(*axes, strict=True)
    tensor = GlobalTensor(
        t, array.name, spec.dtype, extents, spec.role, strides, view_of=(spec.shape, spec.strides)
    )
    tensor.align = tensor.size
    return tensor
