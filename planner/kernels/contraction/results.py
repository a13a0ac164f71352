"""The way of a contraction's sums to its output: finished and stored, after any slices are added."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from tileproof.constraints.expr import Expr, ceil_div, implies, lift, minimum, select, total
from tileproof.constraints.rule import Rule
from tileproof.planner.ir.values import choose
from tileproof.planner.operations.formulas.notation import Subscript
from tileproof.planner.tile.axes import Axes, Frame, Position, name_of
from tileproof.planner.tile.cluster_sum import ClusterSum
from tileproof.planner.tile.epilogue import STAGING_ROWS, BoundEpilogue, Epilogue
from tileproof.planner.tile.fields import known
from tileproof.planner.tile.fragments import Accumulator, Piecewise
from tileproof.planner.tile.groups import GroupedRaster, GroupTile
from tileproof.planner.tile.passes import SliceSum
from tileproof.planner.tile.pointwise import Pointwise, widened
from tileproof.planner.tile.program import GlobalTensor, TilePart
from tileproof.planner.tile.schedulers import OutputTile
from tileproof.planner.tile.views import View
from tileproof.planner.tile.windows import Window

if TYPE_CHECKING:
    from tileproof.planner.kernels.contraction.program import ContractionProgram

_SLICE = "slice of K"


@dataclass(eq=False)
class Results(TilePart):
    t: "ContractionProgram"

    def __post_init__(self) -> None:
        super().__post_init__()
        t, f, c = self.t, self.t.f, self.t.c
        self.out, self.split = t.views[c.formula.out], (f.split_k > 1) & (f.cluster_k == 1)
        tensor, whole = self.out.tensor, "i32" if c.out.dtype == "i32" else "f32"
        tensor.align, tensor.partial = f.vector_c * tensor.size, c.groups is not None
        self.pointwise = Pointwise(c.result, t.views, minimum(f.vector_c, 4), whole)
        self.partials = [self._partials(number) for number in range(len(c.products))]
        tensors = [view.tensor for view in self.partials]
        axes = [Axes.whole([dim], f.lengths) for dim in self._dims]
        self.slice_sum = SliceSum(
            t,
            "sum_slices",
            tensors[0],
            tensors[0].shape[1:],
            tensors,
            axes,
            self.out,
            f.vector_c,
            self.pointwise,
        )
        share = (f.tile_m, ceil_div(f.tile_n, f.cluster_k))
        given = (t, "_c", tensor, f.store, f.vector_c, share, f.warp_tile_n)
        options: dict[str, Any] = {
            "overlays": f.reuse_shared,
            "partial": self.split,
            "instructions_each": self.pointwise.instructions,
            "rows": f.rows.size,
            "pitch": self._pitch(),
            "boxing": partial(self.out.box, f.rows),
        }
        tall = f.warp_tile_m // select(f.is_wgmma, 4, 1) > STAGING_ROWS
        self.epilogue = (
            BoundEpilogue(*given, f.bindings, **options)
            if f.by_fma
            else Epilogue(*given, several_pieces_down=tall, instruction=f.instruction, **options)
        )
        of_warp = f.warp_tile_m * f.warp_tile_n // select(f.is_wgmma, 4, 1)
        self.cluster_sum = ClusterSum(t, f.split_k, f.tile_m * f.tile_n, of_warp, len(c.products))

    @property
    def _dims(self) -> list[tuple[str, ...]]:
        return [*self.t.c.batch, *self.t.f.rows.dims, *self.t.f.cols.dims]

    def _pitch(self) -> Expr:
        pitch, length = self.out.pitch, self.out.tensor.shape[-1]
        if not self.out.runs_along(self.t.f.cols):
            return lift(1)
        return length if pitch is length else lift(math.gcd(pitch.factor, length.factor))

    def _partials(self, number: int) -> View:
        t, f = self.t, self.t.f
        lengths = {_SLICE: f.split_k} | {
            name_of(dim): Axes.whole([dim], f.lengths).size for dim in self._dims
        }
        name, dtype = f"partials{number + 1 if number else ''}", "i32" if t.c.acc_dtype == "i32" else "f32"
        tensor = GlobalTensor(t, t.unique(name), dtype, tuple(lengths.values()), "workspace", when=self.split)
        return View(tensor, tuple(map(Subscript.of, lengths)), lengths, dtype)

    def rules(self) -> Iterator[Rule]:
        f = self.t.f
        sentence = "Split-K stores its partial sums straight from registers."
        yield Rule("partials_direct", "lowering", sentence, implies(f.split_k > 1, f.store == "direct"))
        if self.t.c.groups or not self.out.is_boxed(f.rows, f.cols):
            sentence = (
                "TMA stores a piece of a tile only if it is a box of the output, with no rows left out."
            )
            yield Rule("tma_subscripts_c", "hardware", sentence, f.store != "tma")
        if f.cols.is_box:
            sentence = "The innermost side of the tile's box holds a whole number of vector stores."
            yield Rule("box_holds_vectors", "lowering", sentence, f.cols.box[-1] % f.vector_c == 0)

    @property
    def registers(self) -> Expr:
        """For what the formula reads beside the sums: a warp's columns at once, or a piece of the tile."""
        f, views = self.t.f, [self.t.views[read] for read in self.pointwise.widths]

        def held(across: Axes, down: Axes, piece: int) -> Expr:
            return total(
                piece if view.names & down.names else f.warp_width * view.tensor.size // 16
                for view in views
                if view.names & across.names and not f.by_fma
            )

        return select(f.swap, held(f.rows, f.cols, 32), held(f.cols, f.rows, 16))

    def start(self, acc: Accumulator, tile: OutputTile) -> None:
        """Call it before the steps."""
        if isinstance(scheduler := self.t.scheduler, GroupedRaster):
            scheduler.fetch_owners(None if self.t.f.by_fma else tile.row + acc.warp_corner[0])

    def window(self, tile: OutputTile) -> Window:
        return self.out.window(self.t.frame(tile))

    def store(self, sums: Sequence[Accumulator], tile: OutputTile) -> None:
        k, t, frame = self.k, self.t, self.t.frame(tile)
        if known(self.cluster_sum.when):
            with self.cluster_sum.scattered(sums, tile.slice) as totals:
                finish = self.pointwise.finish(k, totals[0], [acc.array for acc in totals], frame)
                self.cluster_sum.add_into(totals)
                self.epilogue.store(totals[0], finish, self.out.window(frame))
            return
        if known(self.split):
            fixed = frame.fixed | Position({_SLICE: tile.slice})
            for acc, view in zip(sums, self.partials, strict=True):
                self.epilogue.store(acc, widened(acc), view.window(Frame(fixed, frame.axes, frame.corners)))
            return
        finish = self.pointwise.finish(k, sums[0], [acc.array for acc in sums], frame)
        if known(t.f.defer_store):
            t.deferred.keep(sums[0], finish, tile)
            return
        if not isinstance(tile, GroupTile) or not isinstance(scheduler := t.scheduler, GroupedRaster):
            self.epilogue.store(sums[0], finish, self.out.window(frame))
            return

        def zero_if_spare(first: Expr, count: int) -> Any:
            values = finish.piece(first, count)
            return lambda i: choose(tile.is_spare, 0, values(i))

        owns = scheduler.ownership(tile)
        owned = self.out.window(frame, lambda position: owns(position.at[t.f.rows.innermost]))
        self.epilogue.store(sums[0], Piecewise(zero_if_spare, finish.whole), owned)
