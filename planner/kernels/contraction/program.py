"""A formula's sums of products, and what it does with them, as a tile program."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tileproof.constraints.errors import InputError
from tileproof.constraints.expr import (
    TRUE,
    Expr,
    Scalar,
    all_of,
    any_of,
    implies,
    lift,
    maximum,
    minimum,
    select,
    total,
)
from tileproof.constraints.families.resources import occupancy
from tileproof.constraints.formulation import RESOURCES
from tileproof.constraints.rule import Part, Rule
from tileproof.planner.ir.program import BLOCK_AXES, THREAD_AXES, WARP, Program
from tileproof.planner.kernels.contraction.fields import ContractionFields
from tileproof.planner.kernels.contraction.operands import Operand
from tileproof.planner.kernels.contraction.results import Results
from tileproof.planner.kernels.contraction.sources import sources
from tileproof.planner.operations import FormulaOperation
from tileproof.planner.operations.accuracy import PROMOTED_TERMS
from tileproof.planner.tile.axes import Axes, Frame
from tileproof.planner.tile.block_scales import BlockScales
from tileproof.planner.tile.cost import Work
from tileproof.planner.tile.deferred import DeferredStore
from tileproof.planner.tile.fields import known
from tileproof.planner.tile.fma import FmaProduct
from tileproof.planner.tile.fragments import Accumulator
from tileproof.planner.tile.groups import GroupedRaster, GroupTile
from tileproof.planner.tile.pipelines import Feed, Pipeline, Stream
from tileproof.planner.tile.prefetch import Prefetch
from tileproof.planner.tile.products import TensorCoreProduct, TileProduct
from tileproof.planner.tile.program import TileProgram
from tileproof.planner.tile.schedulers import OutputTile, Raster
from tileproof.planner.tile.tiles import BANK_LINE_BYTES, CHUNK_BYTES
from tileproof.planner.tile.views import declare_views
from tileproof.targets.target import Target

_BYTES_PER_RELOAD = 11 * 1024  # an SM's share of memory in that time
_LONG_GROUP = 384  # rows, on average
_FEWEST_USED = 64  # registers of a thread that converts, whatever the schedule allows it


class ContractionProgram(TileProgram):
    def __init__(
        self, op: FormulaOperation, target: Target, schedule: Mapping[str, Scalar] | None = None
    ) -> None:
        super().__init__(op, target, schedule)
        self.op, self.c, self.name = op, (c := op.contraction_on(target)), op.kind.removeprefix("scaled_")
        self.views = declare_views(self, c)
        found = list(sources(c, self.views))
        self.f = f = ContractionFields(self, c, found)
        self.roles, self.index_bits, self.cluster = f.roles, f.index_bits, f.cluster_m * f.cluster_n
        self.cluster_k = f.cluster_k
        self.batch = Axes.whole([(c.groups.axis,)] if c.groups else c.batch, c.extents)
        self.operands = [Operand(self, source) for source in found]
        for place in (Operand.place_expanded, Operand.place_stages, Operand.place_scales):
            for x in self.operands:
                place(x)
        self.conversions = [conversion for x in self.operands for conversion in x.conversions]
        operand = {(x.source.is_a, x.source.factor): x for x in self.operands}
        self.pairs = [(operand[True, left], operand[False, right]) for left, right in c.products]
        self.products = [self._product(*pair) for pair in self.pairs]
        self.scales = [BlockScales([x.scale for x in pair if x.scale], self.views) for pair in c.products]
        self.results = Results(self)
        self.stream = Stream("operands", [copy for x in self.operands for copy in x.copies], stages=f.stages)
        self.pipeline = Pipeline(self, [self.stream])
        self.scheduler = self._scheduler()
        results = f.warp_tile_m * f.warp_tile_n // f.instruction.lanes
        given = (self.results.epilogue, self.scheduler, self.results.window, results)
        self.deferred = DeferredStore(self, f.defer_store, *given)
        a, b = (
            [copy for x in self.operands if x.source.is_a == is_a for copy in x.copies]
            for is_a in (True, False)
        )
        self.pipeline.prefetch = Prefetch(self, f.prefetch, self.scheduler, (a, b), f.stages)
        for name in op.sizes.keys() & {
            *self.fields.all,
            *self.derived(),
            *THREAD_AXES,
            *BLOCK_AXES,
            *RESOURCES,
        }:
            raise InputError(f"{name} has a meaning in every schedule, so it cannot name a size")

    def _product(self, a: Operand, b: Operand) -> TileProduct:
        f = self.f
        given = (self, f.instruction, a.tile, b.tile, (f.warp_tile_m, f.warp_tile_n))
        if f.by_fma:
            self.implied["has_consumers"] = ("fma_plain_pipeline",)
            return FmaProduct(*given, f.bindings)
        rounds = ~f.has_ring & (self.c.multiplied_dtype == "tf32")
        return TensorCoreProduct(
            *given, promotes=self.c.promotes, rounds=rounds, converted=(a.fragments, b.fragments)
        )

    def _scheduler(self) -> Raster:
        f, groups = self.f, self.c.groups
        sizes, tile = (f.rows.size, f.cols.size, f.depth.size), (f.tile_m, f.tile_n, f.tile_k)
        given = (tile, (f.cluster_m, f.cluster_n), f.split_k, f.group_m)
        if groups is None:
            return Raster(self, f.grid_order, sizes, self.batch.size, *given)
        ends = next(tensor for tensor in self.tensors if tensor.name == groups.ends)
        # Blocks that skip drift apart. In long groups that costs more reads of B than it saves products.
        short = sizes[0].hi < _LONG_GROUP * ends.shape[0].lo
        skips = f.is_wgmma & (f.warp_tile_m < f.tile_m) & short
        return GroupedRaster(self, f.grid_order, sizes, lift(1), *given, ends, self.operands[-1].size, skips)

    def frame(self, tile: OutputTile) -> Frame:
        k, rows, cols = self.k, self.f.rows, self.f.cols
        return Frame(
            self.batch.entry(k, tile.entry),
            (rows, cols),
            (rows.corner(k, tile.row), cols.corner(k, tile.col)),
        )

    def emit(self) -> None:
        k, f, first = self.k, self.f, self.products[0]
        converts = any_of(*(conversion.when for conversion in self.conversions))
        # Leaving one step in flight keeps the tensor cores busy, at the price of holding a second slot.
        lags = known(f.is_wgmma & f.has_ring & (f.stages > 1) & ~converts) and not self.c.promotes
        with self.pipeline.consumers(self.scheduler) as feed:
            if defers := known(f.defer_store):
                self.deferred.declare()
            with feed.each_tile() as tile:
                sums = [product.accumulator("acc") for product in self.products]
                for scales, acc in zip(self.scales, sums, strict=True):
                    scales.start(k, acc, lambda step: self._step_frame(tile, step), tile.steps)
                self.results.start(sums[0], tile)
                needed = self._has_rows(tile, sums)
                in_registers = list(filter(None, (x.start_fragments(tile, sums[0]) for x in self.operands)))
                spare = self.roles.consumer_budget - total(part.amount for part in self.live_registers())
                for product, acc in zip(self.products, sums, strict=True):
                    product.start_lag(acc, int(spare) // len(sums))
                if defers:
                    self.deferred.start_steps()
                feed.start_steps()
                with k.loop("step", tile.steps) as step:
                    factors = [scales.advance(step) for scales in self.scales]
                    for conversion in in_registers:
                        conversion.advance(step)
                    slot, refill = feed.acquire_early(self.stream, step)
                    if first.lag and not known(converts):
                        first.meanwhile = refill
                    else:
                        refill()
                    if known(converts):
                        self._convert(feed, slot, tile, step)
                    for product, acc, factor in zip(self.products, sums, factors, strict=True):
                        product.scale = factor
                        with k.when(needed):
                            product.multiply(acc, slot, step == 0)
                    first.wait(lags * len(sums), *sums)
                    with k.when(step > 0 if lags else True):
                        feed.release(self.stream)
                    if defers:
                        self.deferred.store_earlier(sums[0], step, tile.steps)
                feed.end_steps()
                if lags:
                    first.wait(0, *sums)
                    feed.release(self.stream)
                for product, acc in zip(self.products, sums, strict=True):
                    product.finish(acc)
                if known(f.reuse_shared):
                    k.comment("Staging takes over the operands' bytes.")
                    feed.drain()
                self.results.store(sums, tile)
            self.results.epilogue.drain()

    def _has_rows(self, tile: OutputTile, sums: Sequence[Accumulator]) -> Expr:
        """A group's last tile is often so short that a warpgroup can leave its products out."""
        scheduler = self.scheduler
        if not (isinstance(tile, GroupTile) and isinstance(scheduler, GroupedRaster)):
            return TRUE
        if (needed := scheduler.reaches(tile, sums[0].row)) is not TRUE and not self.c.promotes:
            for acc in sums:
                acc.array.fill(0)
        return needed

    def _step_frame(self, tile: OutputTile, step: Expr) -> Frame:
        frame, depth = self.frame(tile), self.f.depth
        start = depth.corner(self.k, (tile.first_step + step) * depth.tile)
        return replace(frame, fixed=frame.fixed | depth.position(start, lift(0)))

    def _convert(self, feed: Feed[OutputTile], slot: Expr, tile: OutputTile, step: Expr) -> None:
        # Without a ring, the pipeline's own barrier shows that the last step's tiles are free.
        if known(self.f.has_ring):
            feed.barrier()
        for conversion in self.conversions:
            if known(conversion.when):
                conversion.run(slot, tile, step)
        if known(self.f.is_wgmma):
            self.k.proxy_fence()
        feed.barrier()

    def launches(self, main: Program) -> Iterator[Program]:
        if isinstance(self.scheduler, GroupedRaster):
            yield self.scheduler.tables()
        yield from (x.gather.program() for x in self.operands if known(x.repacks))
        yield main
        if known(self.results.split):
            yield self.results.slice_sum.program()

    @property
    def block(self) -> tuple[Expr, ...]:
        return self.f.bindings.x, self.f.bindings.y

    def rules(self) -> Iterator[Rule]:
        f = self.f
        sentence = "A tile is not padded if it is swizzled, written by TMA or read by wgmma."
        yield Rule(
            "padding_unswizzled",
            "lowering",
            sentence,
            implies(f.padding > 0, all_of(*(x.staged.span == 0 for x in self.operands))),
        )
        sentence = "`reuse_shared` is set only if no TMA copy can still be using the operands' bytes."
        yield Rule(
            "shared_lifetimes",
            "lowering",
            sentence,
            implies(f.reuse_shared, ~f.has_ring & (f.store == "staged")),
        )
        if f.by_fma:
            sentence = "The fma family has no producer warps, no TMA store and no cluster along K."
            plain = ~f.has_ring & (f.store != "tma") & (f.cluster_k == 1)
            yield Rule("fma_plain_pipeline", "lowering", sentence, plain)
        if self.c.has_block_scales:
            sentence = "Each step applies one block scale, so a K tile lies inside one scale block of 128."
            yield Rule("step_in_scale_block", "lowering", sentence, PROMOTED_TERMS % f.tile_k == 0)
        yield from f.ping_pong_rules(any_of(*(conversion.when for conversion in self.conversions)))
        yield from f.box_rules()
        for pair, product in zip(self.pairs, self.products, strict=True):
            for x in pair:
                yield from x.no_bank_conflicts(product)

    def _scale_count(self, scales: BlockScales) -> Expr:
        f = self.f
        return select(
            f.swap,
            scales.count(f.rows, f.warp_tile_n // 4, f.warp_tile_m),
            scales.count(f.cols, f.warp_tile_m // select(f.is_wgmma, 4, 1), f.warp_tile_n),
        )

    def work(self) -> Work:
        f = self.f
        work = replace(super().work(), hides_epilogue=f.ping_pong & f.ping_pong_pays)
        for each in self.scales:
            in_quads = select(f.swap, lift(each.in_quads(f.rows)), lift(each.in_quads(f.cols)))
            work += each.work(f.depth, self._scale_count(each), in_quads)
        # Converting keeps an SM's issue slots busy, so it shows in full where a free place gets one block more.
        converts, per_sm = any_of(*(x.in_registers for x in self.operands)), work.tiles_per_sm
        room = occupancy(self.target.limits, WARP, self.roles.warps, lift(_FEWEST_USED), self.shared.end)
        # So does fma, whose blocks start early, on the first SMs that a repacking launch leaves.
        starts_early = self.f.by_fma and self.target.has("dependent_launch")
        crowds = any_of(*(x.repacks & starts_early for x in self.operands))
        uneven = ((converts & work.runs_ahead & (per_sm > 1)) | crowds) & (per_sm < room)
        # Nothing is converted until the first step of every resident block has come from memory.
        waits = maximum(minimum(per_sm, self.blocks_per_sm) * work.l2_bytes // _BYTES_PER_RELOAD, 1)
        in_flight = work.stages * work.rows * BANK_LINE_BYTES
        return work + Work(
            tiles_per_sm=select(uneven, 1, 0), reloads=select(converts, waits, 0), in_flight=in_flight
        )

    def live_registers(self) -> tuple[Part, ...]:
        """The allowances are the most that NVRTC 13.0 was seen to need."""
        f, converts = self.f, any_of(*(x.converts | x.in_registers for x in self.operands))
        fragments = maximum(*(product.fragment_registers for product in self.products))
        scales = total(map(self._scale_count, self.scales))
        in_steps = fragments + scales + self.deferred.registers
        # Whole 16-byte cp.async copies need the fewest addresses, and no registers for their data.
        copies = [x.copies[0] for x in self.operands]
        lean = all_of(
            *((copy.path == "async") & (copy.vector * copy.tile.size == CHUNK_BYTES) for copy in copies)
        )
        addresses = select(f.has_ring, 0, select(lean & ~f.is_wgmma, 4, 24)) + 36
        narrow = f.vector_c * self.results.out.tensor.size < CHUNK_BYTES
        # A swapped warpgroup stages four pieces at once.
        masks = select(f.swap, select(f.store == "staged", 64, 24), 16)
        return (
            Part("accumulators", total(product.accumulator_registers for product in self.products)),
            Part("fragments, partial sums or bias", maximum(in_steps, self.results.registers)),
            Part("addresses and counters", select(converts, 0, addresses)),
            Part("addresses and values being expanded", select(converts, 80, 0)),
            Part("owners of rows", select((f.warp_tile_m > 64) & bool(self.c.groups), 8, 0)),
            Part("masks of narrow stores", select(narrow & ~converts, masks, 0)),
        )

    def pruning(self) -> Iterator[Rule]:
        yield from self.f.pruning()
        for x in self.operands:
            yield from x.pruning()

    def cases(self) -> tuple[Expr, ...]:
        f = self.f
        return f.is_wgmma & f.has_ring, f.is_mma & f.has_ring, ~f.is_wgmma & ~f.has_ring

    def derived(self) -> dict[str, Expr]:
        found = {"family": self.f.instruction.family, "k_steps": self.scheduler.k_steps}
        found["swap"] = select(self.f.swap, 1, 0)
        found |= {
            f"instruction_{axis}": size for axis, size in zip("mnk", self.f.instruction.shape, strict=True)
        }
        for x in self.operands:
            found |= {f"ld{x.name}": x.pitch * x.packing, f"span_{x.name}": x.tile.span}
            if self.f.by_fma:
                found[f"thread_tile_{x.axis}"] = x.side.tile // self.f.bindings.threads_on(x.axis)
        return found

    def describe(self) -> str:
        f = self.f
        return (
            f"{self.op} for {self.target.name}: tile {f.tile_m}x{f.tile_n}x{f.tile_k}, "
            f"warp tile {f.warp_tile_m}x{f.warp_tile_n}, {known(f.instruction.var)}, {f.stages} stages"
        )
