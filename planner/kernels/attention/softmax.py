"""Online softmax over one issuer's rows, between the two products."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from tileproof.constraints.expr import TRUE, Expr, ExprLike
from tileproof.planner.ir.builder import RegisterArray
from tileproof.planner.ir.values import Function, Value, ValueLike, apply, choose, shuffle
from tileproof.planner.tile.cost import Work
from tileproof.planner.tile.products import TileProduct
from tileproof.planner.tile.program import TilePart

# The row max starts finite, so that a row whose keys are all masked so far gives 0 and not NaN.
LOWEST = float(np.finfo(np.float32).min)
TINY = float(np.finfo(np.float32).tiny)
# From here on, the rounding of the scaled row max alone could make every probability overflow or vanish. Such
# rows are scaled by the next power of two, which is exact. Their scores are already off by as much as that.
_COARSE = 2.0**24
# A row's max is raised only once a score is this far above it. Probabilities up to 2^8 are as precise as any,
# and most steps then rescale nothing.
_SLACK = 8.0
# Up to this cap, tanh is made from exp2 and rcp. That is off by 2^-22 or so, which the cap multiplies.
_QUICK_CAP = 256
_LOG2_E = math.log2(math.e)


@dataclass(eq=False)
class Softmax(TilePart):
    """The row max is kept scaled and in units of log2, so that each probability is one fma and one exp2."""

    first: TileProduct
    second: TileProduct
    scale: float
    cap: float | None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._factor = (self.cap or self.scale) * _LOG2_E
        self._exact = 2.0 ** math.ceil(math.log2(self._factor))

    def work(self) -> Work:
        rows = self.first.a.extent
        scores = rows * self.first.b.extent * (2 if self.cap else 1)
        return Work(scores=scores, rescaled=rows * self.second.b.extent, statistics=rows)

    def start(self) -> None:
        """Declares the state of one query tile."""
        self.scores, self.output = self.first.accumulator("scores"), self.second.accumulator("output")
        self._ranked = self.scores.layout.ranked()
        self.rows, self.cols = self._ranked.shape
        self.row_max, self.row_sum, self.row_scale = (
            self.k.registers(name, "f32", self.rows) for name in ("row_max", "row_sum", "row_scale")
        )
        self.row_sum.fill(0)
        self.row_max.fill(LOWEST)
        self.row_scale.fill(self._exact)

    def apply_cap(self) -> None:
        """Leaves the tanh of each score, so that the cap is what remains to scale it by."""
        if not self.cap:
            return
        scores, inner = self.scores.array, self.scale / self.cap
        with self.k.unrolled("i", self.scores.layout.registers) as i:
            if self.cap > _QUICK_CAP:
                scores[i] = apply("tanh", scores[i] * inner)
            else:
                grown = apply("exp2", scores[i] * (2 * _LOG2_E * inner))
                scores[i] = apply("fma", apply("rcp", grown + 1.0), -2.0, 1.0)

    def mask(self, seen: Callable[[Expr, Expr], Callable[[Expr], Expr]]) -> None:
        """For a row and a column of the block's tile, `seen` tells which keys count, by how far on they are."""
        k, scores = self.k, self.scores
        with k.unrolled("r", self.rows) as r:
            counts = seen(*scores.position(self._at(r, 0)))
            with k.unrolled("c", self.cols) as c:
                at = self._at(r, c)
                scores.array[at] = choose(counts(scores.layout(0, at)[1]), scores.array[at], -math.inf)

    def raise_max(self, is_first: bool) -> None:
        """Sets the rescale of what came before, in the threads where a row's max has to grow."""
        k, top = self.k, self._tops()
        self.rescale = k.registers("rescale", "f32", self.rows)
        excesses = (self._exponent(top[r], r) for r in range(self.rows))
        self._grows = TRUE if is_first else k.index(reduce(partial(apply, "max"), excesses) > _SLACK, "grows")
        with k.when(self._grows), k.unrolled("r", self.rows) as r:
            scale, exact = self._factor, self._exact
            scaled = choose(apply("abs", top[r] * scale) < _COARSE, top[r] * scale, top[r] * exact)
            top[r] = apply("max", scaled, self.row_max[r])
            self.rescale[r] = apply("exp2", self.row_max[r] - top[r])
            self.row_max[r] = top[r]
            self.row_sum[r] = self.row_sum[r] * self.rescale[r]
            self.row_scale[r] = choose(apply("abs", top[r]) < _COARSE, scale, exact)

    def exponentiate(self) -> None:
        """Turns the scores into probabilities in place, in the order in which they are then packed."""
        k, scores = self.k, self.scores.array
        with k.unrolled("at", len(scores)) as at:
            r = self._ranked(0, at)[0]
            scores[at] = apply("exp2", self._exponent(scores[at], r))
            self.row_sum[r] = self.row_sum[r] + scores[at]

    def _tops(self) -> RegisterArray:
        """Each row's largest score in this step."""
        k, scores, top = self.k, self.scores.array, self.k.registers("top", "f32", self.rows)
        with k.unrolled("r", self.rows) as r:
            top[r] = apply("max", scores[self._at(r, 0)], scores[self._at(r, 1)])
            with k.unrolled("c", self.cols, start=2, step=2) as c:
                pair = apply("max", scores[self._at(r, c)], scores[self._at(r, c + 1)])
                top[r] = apply("max", top[r], pair)
            self._across_lanes("max", top, r)
        return top

    def _exponent(self, score: Value, row: ExprLike) -> Value:
        return apply("fma", score, self.row_scale[row], self.row_max[row] * -1.0)

    def rescale_output(self) -> None:
        with self.k.when(self._grows), self.k.unrolled("i", self.output.layout.registers) as i:
            self.output.array[i] = self._by_row(i, self.rescale)

    def finish(self, last_factor: Callable[[Expr, Expr, Value, Value], ValueLike]) -> None:
        """`last_factor` takes a row of the block's tile, whether this lane is its first, and its max and sum."""
        with self.k.unrolled("r", self.rows) as r:
            self._across_lanes("add", self.row_sum, r)
            row, col = self.scores.position(self._at(r, 0))
            self.row_sum[r] = last_factor(row, col == 0, self.row_max[r], self.row_sum[r])

    def log_sum(self, row_max: Value, row_sum: Value) -> Value:
        """The natural log of a row's sum of exponentials: -inf if it has none."""
        unit = choose(apply("abs", row_max) < _COARSE, 1 / _LOG2_E, self._factor / self._exact / _LOG2_E)
        return apply("fma", row_max, unit, apply("log2", row_sum) * (1 / _LOG2_E))

    def normalised(self, i: Expr) -> Value:
        return self._by_row(i, self.row_sum)

    def _by_row(self, i: Expr, factors: RegisterArray) -> Value:
        return self.output.array[i] * factors[self.output.layout.ranked()(0, i)[0]]

    def _at(self, row: ExprLike, col: ExprLike) -> Expr:
        """The register of one of this lane's scores."""
        at: Expr = self._ranked.locate(row, col)[1]
        return at

    def _across_lanes(self, function: Function, array: RegisterArray, index: ExprLike) -> None:
        layout = self.scores.layout
        for mask in (1 << bit for bit in range(layout.lanes.bit_length() - 1)):
            if layout(mask, 0)[0] == 0:  # this bit of the lane moves along a row
                array[index] = apply(function, array[index], shuffle(array[index], mask))
