"""The launches around a product: gathering an operand before it, and summing split-K slices after it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tileproof.constraints.expr import Expr, ceil_div, lift, minimum, select
from tileproof.constraints.families import binding
from tileproof.constraints.families.banks import by_case
from tileproof.constraints.layout import Digit, Layout
from tileproof.constraints.rule import Rule
from tileproof.planner.ir.builder import Builder
from tileproof.planner.ir.program import Program
from tileproof.planner.operations.formulas.notation import Read
from tileproof.planner.tile.axes import Axes, Frame, Position, digits
from tileproof.planner.tile.cost import Work
from tileproof.planner.tile.epilogue import PARTIAL_BYTES, store_direct
from tileproof.planner.tile.fields import known
from tileproof.planner.tile.fragments import Accumulator, converted
from tileproof.planner.tile.pointwise import Pointwise
from tileproof.planner.tile.program import GlobalTensor, TilePart
from tileproof.planner.tile.tiles import CHUNK_BYTES
from tileproof.planner.tile.views import View
from tileproof.planner.tile.windows import Window

_THREADS = 128
_ROWS_PER_THREAD = 4  # of a plain repack, so that a thread has several loads in flight
_SLICES_IN_FLIGHT = 16


@dataclass(eq=False)
class Pass(TilePart, ABC):
    """A launch in which each thread takes one patch of the last two axes of `covered`."""

    name: str
    workspace: GlobalTensor
    """It runs where this is there."""
    covered: tuple[Expr, ...]

    @property
    @abstractmethod
    def patch(self) -> tuple[Expr, Expr, Expr]:
        """Its height and width, and the most threads of a block that lie side by side."""

    @abstractmethod
    def emit(self, k: Builder, origin: tuple[Expr, ...]) -> None: ...

    def _blocks(self) -> tuple[Expr, Expr, Expr]:
        """The threads of a block that lie side by side, the blocks that do, and those of a batch entry."""
        (*_, rows, cols), (height, width, most) = self.covered, self.patch
        powers = (1 << bit for bit in range(most.hi.bit_length() - 1))
        across = minimum(by_case([(width * power >= cols.hi, power) for power in powers], most), most)
        blocks_across = ceil_div(cols, width * across)
        return across, blocks_across, ceil_div(rows, height * (_THREADS // across)) * blocks_across

    @property
    def grid(self) -> Expr:
        return math.prod(self.covered[:-2], start=self._blocks()[2])

    def rules(self) -> Iterator[Rule]:
        (rule,) = binding.grid_rules(self.t.target.limits.grid, [self.grid])
        sentence = f"The grid of the launch `{self.name}` is within its limit."
        yield replace(rule, id=f"grid_{self.name}", kind="lowering", sentence=sentence).when(
            self.workspace.when
        )

    def work(self) -> Work:
        return Work(passes=select(self.workspace.when, 1, 0))

    def program(self) -> Program:
        k = self.t.helper(self.name, self.grid, _THREADS)
        (across, blocks_across, per_entry), (height, width, _) = self._blocks(), self.patch
        block = k.block_x % per_entry
        row = k.let(
            "patch_row", (block // blocks_across * (_THREADS // across) + k.thread // across) * height
        )
        col = k.let("patch_col", (block % blocks_across * across + k.thread % across) * width)
        entry = [k.let("entry", each) for each in digits(k.block_x // per_entry, self.covered[:-2])]
        self.emit(k, (*entry, row, col))
        return k.program()


@dataclass(eq=False)
class Gather(Pass):
    """Writes an operand's elements, whatever they are made from, into aligned rows that end in zeros."""

    value: Pointwise
    batch: Axes
    side: Axes
    depth: Axes
    k_outer: Expr
    """The workspace has a row for each place along `depth`, and not for each along `side`."""
    turns: Expr
    """The largest tensor lies the other way round."""
    vector: Expr
    """The elements in one read of that."""

    @property
    def patch(self) -> tuple[Expr, Expr, Expr]:
        width = lift(CHUNK_BYTES // self.workspace.size)
        return select(self.turns, self.vector, _ROWS_PER_THREAD), width, select(self.turns, 4, 32)

    def work(self) -> Work:
        return super().work() + Work(repacked_bytes=self.workspace.nbytes)

    def emit(self, k: Builder, origin: tuple[Expr, ...]) -> None:
        (*entry, row, col), dtype, value = origin, self.workspace.dtype, self.value
        height, width = int(self.patch[0]), int(self.patch[1])
        layout = Layout((), (Digit(width, col=1), Digit(height, row=1)))
        axes = (self.depth, self.side) if known(self.k_outer) else (self.side, self.depth)
        frame = Frame(self.batch.entry(k, *entry) if entry else Position(), axes, origin=(row, col))
        held, writes = value.loaded(k, layout, lift(0), frame), Window(self.workspace.ir, origin)
        with k.unrolled("i", height) as i:
            if isinstance(value.node, Read) and value.views[value.node].dtype == dtype:
                chunk = k.registers("chunk", dtype, width)
                chunk.fill(0)
                with k.unrolled("j", width) as j:
                    chunk[j] = held[value.node](i * width + j)
            else:
                values = value.within_sum(held, lambda e: frame(*layout(0, e)), self.depth)
                chunk = converted(k, dtype, values, i * width, width)
            k.store(writes.at(i, 0), chunk.part(), writes.holds(i, 0))


@dataclass(eq=False)
class SliceSum(Pass):
    """Adds the slices of each sum in order, so that the result is the same on every run, and finishes it."""

    partials: Sequence[GlobalTensor]
    axes: Sequence[Axes]
    """One for each axis of `covered`."""
    out: View
    vector: Expr
    pointwise: Pointwise

    @property
    def patch(self) -> tuple[Expr, Expr, Expr]:
        return lift(1), minimum(self.vector, CHUNK_BYTES // PARTIAL_BYTES), lift(_THREADS)

    def work(self) -> Work:
        return super().work() + Work(partial_bytes=self.workspace.nbytes * len(self.partials))

    def emit(self, k: Builder, origin: tuple[Expr, ...]) -> None:
        width, slices = int(self.patch[1]), int(self.workspace.shape[0])
        batch = max(size for size in range(1, _SLICES_IN_FLIGHT + 1) if slices % size == 0)
        with k.when((origin[-2] < self.covered[-2]) & (origin[-1] < self.covered[-1])):
            totals = []
            for partials in self.partials:
                totals.append(sums := k.registers("sums", partials.dtype, width))
                sums.fill(0)
                with k.loop("first_slice", slices, step=batch) as first:
                    parts = k.registers("parts", partials.dtype, batch * width)
                    with k.unrolled("i", batch) as i:
                        k.load(parts.part(i * width, width), partials.ir[(first + i, *origin)])
                    with k.unrolled("i", batch) as i, k.unrolled("e", width) as e:
                        sums[e] = sums[e] + parts[i * width + e]
            acc = Accumulator(totals[0], Layout((), (Digit(width, col=1),)), lift(0), lift(0), lift(0))
            fixed = Position()
            for axes, at in zip(self.axes[:-2], origin[:-2], strict=True):
                fixed |= axes.entry(k, at)
            frame = Frame(fixed, (self.axes[-2], self.axes[-1]), ((origin[-2],), (origin[-1],)))
            store_direct(k, acc, self.pointwise.finish(k, acc, totals, frame), self.out.window(frame), width)
