"""Scales that are the same throughout a step, and so multiply the step's sums instead of its operands."""

from collections.abc import Callable, Mapping, Sequence

from tileproof.constraints.expr import Expr, ceil_div, total
from tileproof.constraints.families.banks import by_case
from tileproof.planner.ir.builder import Builder
from tileproof.planner.operations.formulas.notation import Node, Read, product
from tileproof.planner.tile.axes import Axes, Frame
from tileproof.planner.tile.cost import Work
from tileproof.planner.tile.fragments import Accumulator, Finish
from tileproof.planner.tile.pointwise import Pointwise, ReadsAhead
from tileproof.planner.tile.reads import QUAD, equal_run
from tileproof.planner.tile.views import View


class BlockScales:
    """Each thread reads its own from global memory. With no `factors` it does nothing."""

    def __init__(self, factors: Sequence[Node], views: Mapping[Read, View]) -> None:
        self.factors, self.value = factors, Pointwise(product(*factors), views, 1)
        self.ahead = ReadsAhead(self.value, list(self.value.widths))
        self._views = [views[read] for read in self.value.widths]

    def count(self, cols: Axes, warp_rows: Expr, warp_cols: Expr) -> Expr:
        """What a thread loads for a step. Columns share a scale only as far as no warp's tile cuts their block."""
        counts = []
        for block in (equal_run(view, cols) for view in self._views):
            runs = [
                (warp_cols % run == 0, warp_cols // run)
                for run in (256, 128, 64, 32, 16, 8)
                if block % run == 0
            ]
            counts.append(by_case(runs, warp_cols // 4) if block else ceil_div(warp_rows, 8))
        return total(counts)

    def work(self, depth: Axes, count: Expr, in_quads: Expr) -> Work:
        """Scales that lie along K are in the cache after the first step."""
        misses = any(not depth.names & set(view.subscripts[-1].axes) for view in self._views)
        return Work(reads_ahead=~in_quads & misses, scales=count) if self.factors else Work()

    def in_quads(self, cols: Axes) -> bool:
        """Whether the eight columns that four lanes hold share their scales."""
        return all(equal_run(view, cols) % (2 * QUAD) == 0 for view in self._views)

    def start(self, k: Builder, acc: Accumulator, frame: Callable[[Expr], Frame], steps: Expr) -> None:
        """`frame` gives the output tile's at a step."""
        self.ahead.start(k, acc.layout, acc.lane, lambda step: frame(step).shifted(acc.row, acc.col), steps)

    def advance(self, step: Expr) -> Finish | None:
        return self.value.values(self.ahead.advance(step)) if self.factors else None
