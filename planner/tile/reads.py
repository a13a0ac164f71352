"""The elements of a tensor that go with a thread's registers, each loaded once."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tileproof.constraints.expr import Expr, ExprLike, lift, maximum, minimum
from tileproof.constraints.layout import Digit, Layout
from tileproof.planner.ir.builder import Builder, RegisterArray
from tileproof.planner.ir.values import Value, choose, shuffle
from tileproof.planner.tile.axes import Axes, Frame
from tileproof.planner.tile.views import View

QUAD = 4  # the lanes that hold one row of a fragment


def widest(view: View, vector: ExprLike) -> Expr:
    """The most elements, up to `vector`, that it can be read at once in. The tensor is aligned for that."""
    if view.subscripts[-1].axis is None:
        return lift(1)
    width = minimum(vector, math.gcd(view.pitch.factor * view.packing, 16 * view.packing // view.tensor.size))
    view.tensor.align = maximum(view.tensor.align, width * view.tensor.size // view.packing)
    return width


def equal_run(view: View, axes: Axes) -> int:
    """So many aligned indices along `axes` read the same element; all of them if it is zero."""
    uses = (at for at in view.subscripts if axes.names & set(at.axes))
    return math.gcd(*(at.divisor if at.axes == (axes.innermost,) else 1 for at in uses))


def first_registers(layout: Layout, most: int) -> Layout:
    """Of as many of its first registers as repeat throughout it, up to `most`."""
    kept = []
    for digit in layout.register:
        kept.append(replace(digit, extent=max(n for n in range(1, most + 1) if digit.extent % n == 0)))
        most = most // digit.extent if kept[-1] == digit else 1
    return Layout(layout.lane, tuple(kept))


@dataclass(eq=False)
class HeldRead:
    """Registers for `view` at each place of `layout` in `frame`. Places that share an element share a register."""

    k: Builder
    view: View
    layout: Layout
    lane: Expr
    frame: Frame
    vector: int
    """Elements in a load, at most."""

    def __post_init__(self) -> None:
        view, split = self.view, list(self._digits())
        loaded = [digit for digit, varies in split if varies]
        self.side, self.width = 1, 1
        for side, axes in enumerate(self.frame.axes):
            unit = next((digit for digit in loaded if _move(digit, side) == 1), None)
            if unit and view.runs_along(axes):
                others = (
                    _move(d, side) for d in (*self.layout.lane, *loaded) if d is not unit and d.extent > 1
                )
                self.side = side
                self.width = math.gcd(self.vector, unit.extent, self.frame.aligned(side), *others)
                loaded.sort(key=lambda digit: digit is not unit)
        self.loaded = Layout(self.layout.lane, tuple(loaded))
        weights = {id(digit): math.prod(d.extent for d in loaded[:at]) for at, digit in enumerate(loaded)}
        self.number = Layout(
            (), tuple(Digit(digit.extent, col=weights.get(id(digit), 0)) for digit, _ in split)
        )
        self.stored = max(self.width // view.packing, 1)
        # Narrow loads that shared a register would wait for each other.
        self.room = max(self.stored, 4 // view.tensor.size)
        count = self.loaded.registers // self.width * self.room
        self.array = self.k.registers(f"{view.tensor.name}_values", view.tensor.dtype, count)
        self.array.fill(0)

    def _digits(self) -> Iterator[tuple[Digit, bool]]:
        """The register's, split where a block of equal elements ends, and whether each changes the element."""
        for digit in (digit for digit in self.layout.register if digit.extent > 1):
            side = int(digit.col != 0)
            block = self._block(side)
            within = min(max(block // _move(digit, side), 1), digit.extent) if block else digit.extent
            if within > 1:
                yield replace(digit, extent=within), False
            if within < digit.extent:
                yield Digit(digit.extent // within, digit.row * within, digit.col * within), True

    def _block(self, side: int) -> int:
        """Its `equal_run` along a side, as far as the frame and the layout keep that whole."""
        if not (run := equal_run(self.view, self.frame.axes[side])):
            return 0
        most = math.gcd(run, self.frame.aligned(side))
        spans = [
            (_move(d, side), _move(d, side) * d.extent) for d in (*self.layout.lane, *self.layout.register)
        ]
        for block in (most // n for n in range(1, min(most, 256) + 1) if most % n == 0):
            if all(
                step % block == 0 or block % end == 0 or block % step == end % block == 0
                for step, end in spans
            ):
                return block
        return 1

    def load(self, frame: Frame | None = None) -> None:
        """Zeros outside the tensor. Another `frame` must be aligned as the first."""
        k, view, frame = self.k, self.view, frame or self.frame
        k.use(view.tensor.ir)
        with k.unrolled("i", self.loaded.registers // self.width) as i:
            row, col = map(lift, self.loaded(self.lane, i * self.width))
            here = frame.shifted(k.let("row", row), k.let("col", col))
            window = view.window(here if self.side else here.transposed())
            window.load(k, self.array, i * self.room, lift(0), lift(0), self.stored)

    def __call__(self, register: Expr) -> Value:
        return self._element(lift(self.number(0, register)[1]), self.frame)

    @property
    def is_same_in_quads(self) -> bool:
        """Whether each four neighbouring lanes hold the same elements."""
        digit = self.layout.lane[0]
        side = int(digit.col != 0)
        return digit.extent == QUAD and self._block(side) % max(_move(digit, side) * QUAD, 1) == 0

    def wide_registers(self, name: str) -> RegisterArray:
        """For its elements as f32."""
        array = self.k.registers(f"{self.view.tensor.name}_{name}", "f32", self.loaded.registers)
        array.fill(0)
        return array

    def copy_to(self, wide: RegisterArray, frame: Frame) -> None:
        """The next load then leaves them alone. The last one was of `frame`."""
        with self.k.unrolled("i", self.loaded.registers) as i:
            # ptxas would put a plain move after the next load, and wait for that at once. A shuffle stays here.
            wide[i] = shuffle(self._element(i, frame).to("f32"), 0)

    def among(self, wide: RegisterArray, register: Expr) -> Value:
        return wide[self.number(0, register)[1]]

    def _element(self, number: Expr, frame: Frame) -> Value:
        view = self.view
        elements, first = self.array.view(view.dtype), number // self.width * (self.room * view.packing)
        if self.width >= view.packing:
            return elements[first + number % self.width]
        last = view.elements(frame(*self.loaded(self.lane, number)))[-1]
        return choose(maximum(last, 0) % 2 == 1, elements[first + 1].to("f32"), elements[first].to("f32"))


def _move(digit: Digit, side: int) -> int:
    return digit.col if side else digit.row
