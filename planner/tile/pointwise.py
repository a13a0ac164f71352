"""A formula's pointwise parts as values of the IR."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial

from tileproof.constraints.expr import Expr, ExprLike, lift, minimum
from tileproof.constraints.layout import Layout
from tileproof.planner.ir.builder import Builder, RegisterArray
from tileproof.planner.ir.values import Scalar, Value, apply, as_value, choose, shuffle_idx
from tileproof.planner.operations.formulas.notation import (
    Accumulated,
    Argument,
    Call,
    Node,
    Number,
    Read,
    parts,
    reads,
)
from tileproof.planner.tile.axes import Axes, Frame, Position
from tileproof.planner.tile.fragments import Accumulator, Finish, Piecewise
from tileproof.planner.tile.reads import QUAD, HeldRead, first_registers, widest
from tileproof.planner.tile.views import View

# A minimax fit of log2 of the normal distribution's tail, highest power first. With it gelu is within
# 5e-7 of the erf form everywhere, for one exp2 and no division.
_LOG2_NORMAL_TAIL = (-0.000478837306, 0.00712685957, -0.0519444937, -0.459848735, -1.15086373, -1.00002447)
_NO_TAIL = 16.0  # from here on it is zero in f32, and an infinite x must not multiply that
_LOG2_E = math.log2(math.e)


def _gelu(x: Value) -> Value:
    size = apply("min", apply("abs", x), _NO_TAIL)
    first, second, *rest = _LOG2_NORMAL_TAIL
    exponent = apply("fma", size, first, second)
    for coefficient in rest:
        exponent = apply("fma", size, exponent, coefficient)
    return apply("max_nan", x, 0) - size * apply("exp2", exponent)


def _sigmoid(x: Value) -> Value:
    return apply("rcp", apply("exp2", x * -_LOG2_E) + 1)


def _greater(x: Value, y: Value | int) -> Value:
    return apply("max_nan" if x.dtype == "f32" else "max", x, y)


# With the instructions that each takes beyond one. A special function counts as four.
_FUNCTIONS: dict[str, tuple[Callable[..., Value], int]] = {
    **{name: (partial(apply, name), 0) for name in ("add", "sub", "mul", "neg", "abs")},
    "div": (partial(apply, "div"), 12),
    "min": (lambda x, y: apply("min_nan" if x.dtype == "f32" else "min", x, y), 1),
    "max": (_greater, 1),
    "relu": (lambda x: _greater(x, 0), 1),
    "gelu": (_gelu, 8),
    # tanh(u) + 1 is twice the sigmoid of 2u.
    "gelu_tanh": (lambda x: x * _sigmoid(x * apply("fma", x * x, 0.044715, 1) * math.sqrt(8 / math.pi)), 20),
    "silu": (lambda x: x * _sigmoid(x), 16),
    "sigmoid": (_sigmoid, 16),
    "tanh": (partial(apply, "tanh"), 24),
    "exp": (lambda x: apply("exp2", x * _LOG2_E), 8),
    "log": (lambda x: apply("log2", x) * math.log(2), 8),
    "sqrt": (partial(apply, "sqrt"), 12),
    "rsqrt": (partial(apply, "rsqrt"), 8),
}


def evaluate(node: Node, given: Callable[[Read | Accumulated], Value], dtype: str = "f32") -> Value:
    @cache
    def value(node: Node) -> Value:
        match node:
            case Number(number):
                return as_value(number, dtype)
            case Argument(name):
                return Scalar("f32", name)
            case Call(function, args):
                return _FUNCTIONS[function][0](*map(value, args))
        return given(node).to(dtype)

    return value(node)


def widened(acc: Accumulator) -> Finish:
    """The sums as they are, in f32 or i32."""
    return lambda i: acc.array[i].to("i32" if acc.array.dtype == "i32" else "f32")


@dataclass(eq=False)
class Pointwise:
    """`node`, computed in `dtype`. It reads its tensors at most `vector` elements at a time."""

    node: Node
    views: Mapping[Read, View]
    vector: ExprLike
    dtype: str = "f32"

    def __post_init__(self) -> None:
        self.widths = {read: widest(self.views[read], self.vector) for read in reads(self.node)}

    @property
    def instructions(self) -> int:
        return sum(_FUNCTIONS[part.function][1] for part in set(parts(self.node)) if isinstance(part, Call))

    def hold(
        self, k: Builder, layout: Layout, lane: Expr, frame: Frame, only: Sequence[Read] | None = None
    ) -> dict[Read, HeldRead]:
        """Registers for its reads, which the caller loads."""
        wanted = self.widths if only is None else only
        return {
            read: HeldRead(k, self.views[read], layout, lane, frame, int(self.widths[read]))
            for read in wanted
        }

    def values(self, given: Mapping[Node, Finish]) -> Finish:
        return lambda i: evaluate(self.node, lambda node: given[node](i), self.dtype)

    def within_sum(
        self, given: Mapping[Node, Finish], place: Callable[[Expr], Position], depth: Axes
    ) -> Finish:
        """Zero past the sum's end, where the tensors read as zeros but a function of them need not."""
        values = self.values(given)
        return lambda i: choose(place(i).is_within(depth), values(i), 0)

    def loaded(
        self, k: Builder, layout: Layout, lane: Expr, frame: Frame, only: Sequence[Read] | None = None
    ) -> dict[Node, Finish]:
        held = self.hold(k, layout, lane, frame, only)
        for each in held.values():
            each.load()
        return dict(held.items())

    def finish(self, k: Builder, acc: Accumulator, sums: Sequence[RegisterArray], frame: Frame) -> Piecewise:
        """What varies along one side of the tile is loaded at once, so that only one latency shows."""
        frame = frame.shifted(acc.row, acc.col)
        large = [r for r in self.widths if all(axes.names & self.views[r].names for axes in frame.axes)]
        given = self.loaded(k, acc.layout, acc.lane, frame, [r for r in self.widths if r not in large])
        given |= {Accumulated(number): array.__getitem__ for number, array in enumerate(sums)}

        def piece(first: Expr, count: int) -> Finish:
            here = frame.shifted(*acc.layout(0, first))
            held = self.loaded(k, first_registers(acc.layout, count), acc.lane, here, large)
            return self.values(given | {read: partial(_within, each, count) for read, each in held.items()})

        return Piecewise(piece) if large else Piecewise(lambda first, count: self.values(given), whole=True)


def _within(held: Finish, count: int, register: Expr) -> Value:
    return held(lift(register) % count)


class ReadsAhead:
    """Reads that change from step to step, each loaded before it is used.

    One step is often shorter than a load takes. So four lanes that need the same elements load four steps'.
    """

    def __init__(self, value: Pointwise, wanted: Sequence[Read]) -> None:
        self.value, self.wanted = value, wanted
        self.held: dict[Read, HeldRead] = {}

    def start(
        self, k: Builder, layout: Layout, lane: Expr, frame: Callable[[Expr], Frame], steps: Expr
    ) -> None:
        if not self.wanted:
            return
        self.k, self.held = k, self.value.hold(k, layout, lane, frame(lift(0)), self.wanted)
        self.turns = QUAD if all(held.is_same_in_quads for held in self.held.values()) else 1
        self.frame: Callable[[Expr], Frame] = lambda first: frame(
            minimum(first + k.lane % self.turns, steps - 1)
        )
        self.arrived = {read: held.wide_registers("arrived") for read, held in self.held.items()}
        for held in self.held.values():
            # A lane loads for all four, so it reads at the first one's place: its own may be outside the tensor.
            held.lane = lane // self.turns * self.turns
            held.load(self.frame(lift(0)))

    def advance(self, step: Expr) -> dict[Node, Finish]:
        if not self.held:
            return {}
        k, found = self.k, dict[Node, Finish]()
        with k.when(step % self.turns == 0):
            for read, held in self.held.items():
                held.copy_to(self.arrived[read], self.frame(step))
            for held in self.held.values():
                held.load(self.frame(step + self.turns))
        for read, held in self.held.items():
            now = arrived = self.arrived[read]
            if self.turns > 1:
                now = held.wide_registers("now")
                with k.unrolled("i", now.registers.count) as i:
                    now[i] = shuffle_idx(arrived[i], k.lane // QUAD * QUAD + step % QUAD)
            found[read] = partial(held.among, now)
        return found
