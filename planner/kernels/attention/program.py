"""softmax(scale * q @ k.T) @ v, as a tile program.

The loop is skewed: a step issues its own first product and the second product of the step before.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import TypeVar

from tileproof.constraints.expr import (
    FALSE,
    TRUE,
    Expr,
    ExprLike,
    Scalar,
    implies,
    lift,
    maximum,
    minimum,
    select,
)
from tileproof.constraints.families import resources
from tileproof.constraints.rule import Part, Rule
from tileproof.planner.ir.program import Program
from tileproof.planner.kernels.attention.arguments import Arguments
from tileproof.planner.kernels.attention.fields import PRODUCER_WARPS, AttentionFields
from tileproof.planner.kernels.attention.loads import KeyCopy, PaddedTile, RowCopy
from tileproof.planner.kernels.attention.order import QueryOrder
from tileproof.planner.kernels.attention.results import Results
from tileproof.planner.kernels.attention.rows import QueryTile
from tileproof.planner.kernels.attention.softmax import Softmax
from tileproof.planner.kernels.attention.work_table import WorkTable
from tileproof.planner.operations import Attention
from tileproof.planner.tile.access import Access
from tileproof.planner.tile.chaining import ChainedProduct
from tileproof.planner.tile.cost import Work
from tileproof.planner.tile.epilogue import Epilogue
from tileproof.planner.tile.fields import known
from tileproof.planner.tile.pipelines import Feed, Pipeline, Stream
from tileproof.planner.tile.products import TensorCoreProduct
from tileproof.planner.tile.program import TileProgram
from tileproof.planner.tile.tiles import ATOM_ROWS, BANK_LINE_BYTES, CHUNK_BYTES, panel_span
from tileproof.planner.tile.turns import Turns
from tileproof.targets.target import Target

C = TypeVar("C", bound=RowCopy)
_TURN_BARRIER = 1  # one for each of at most seven consumer warpgroups
_IMPLIED = {
    "instruction_k_divides": ("attention_dtype",),
    "staging_rows": ("attention_dtype",),
    "output_type": ("instruction_exists",),
    "producer_issues_tma": ("attention_pipeline",),
    "warp_tile_n_divides": ("scores_in_registers",),
    "left_operand_layout": ("accumulator_layouts", "attention_dtype"),
}


class AttentionProgram(TileProgram):
    name = "attention"

    def __init__(self, op: Attention, target: Target, schedule: Mapping[str, Scalar] | None = None) -> None:
        super().__init__(op, target, schedule)
        self.op, self.f = op, (f := AttentionFields(self.fields, op, target))
        self.implied |= _IMPLIED
        self.roles, self.index_bits, by_tma = f.roles, f.index_bits, f.load == "tma"
        align = select(f.is_wgmma | by_tma | (f.store == "tma"), ATOM_ROWS, 1) * BANK_LINE_BYTES

        def tile(
            name: str, rows: Expr, dims: tuple[Expr, Expr], slots: Expr | int, wgmma: Expr
        ) -> PaddedTile:
            return PaddedTile(
                *(self, name, op.dtype, rows, dims[1]),
                used=dims[0],
                span=panel_span(dims[1] * f.size, f.swizzle),
                slots=slots,
                k_major=lift(name != "v"),
                read_by_wgmma=wgmma,
                align=align,
                label=name.upper(),
            )

        q = tile("q", f.tile_q, (f.dim_qk, f.cols_qk), 1, f.is_wgmma & ~f.q_in_registers)
        k = tile("k", f.tile_kv, (f.dim_qk, f.cols_qk), f.stages, f.is_wgmma)
        v = tile("v", f.tile_kv, (f.dim_v, f.cols_v), f.stages, f.is_wgmma)
        p = tile("p", f.tile_q, (f.tile_kv, f.tile_kv), select(f.p_in_registers, 0, 1), f.is_wgmma)
        self.qk = TensorCoreProduct(
            self, f.qk, q, k, (f.warp_tile_q, f.warp_tile_kv), a_in_registers=f.q_in_registers, b_at_once=2
        )
        self.pv = ChainedProduct(
            self,
            f.pv,
            p,
            v,
            (f.warp_tile_q, f.dim_v),
            self.qk,
            a_in_registers=f.p_in_registers,
            b_at_once=2,
        )
        self.softmax = Softmax(self, self.qk, self.pv, op.scale, op.softcap)

        Access(self, "", "Q, K and V", f.load, f.vector, math.gcd(op.head_dim, op.head_dim_v), f.size)
        self.arguments = Arguments(self, op, f.vector, for_model=schedule is None)

        def copy(kind: type[C], rules_of: str, tile: PaddedTile, parts: ExprLike = 1) -> C:
            sources = [self.arguments.inputs[tile.name]]
            return kind(self, rules_of, tile, sources, lambda *_: (), f.load, f.vector, parts=lift(parts))

        self.key_copy, self.value_copy = copy(KeyCopy, "kv", k), copy(KeyCopy, "kv", v, f.split_v)
        self.queries = Stream("q", [copy(RowCopy, "q", q)], once=True)
        self.keys = Stream("k", [self.key_copy])
        self.values = Stream("v", [self.value_copy])
        self.table = WorkTable(self, f, self.arguments)
        self.results = Results(self, f, self.arguments, self.table, self.softmax)
        # Without producers a block has one tile, so its staging can lie over the operands.
        self.epilogue = Epilogue(
            *(self, "_out", self.results.out, f.store, f.vector_out, (f.tile_q, f.dim_v), f.dim_v),
            overlays=f.roles.producer_warps == 0,
            widest=f.store_swizzle,
            align=align,
            partial=f.merges,
            rows=self.arguments.seq_q * f.packing.real_heads,
        )
        self.pipeline = Pipeline(self, (self.queries, self.keys, self.values))
        self.order = QueryOrder(self, f.grid_order, f, self.arguments, self.table)

    def launches(self, main: Program) -> Iterator[Program]:
        if known(self.f.work_table):
            yield self.table.program()
        yield main
        if known(self.f.merges):
            yield self.results.program()

    def emit(self) -> None:
        self.turns = turns = Turns(self.k, int(self.qk.issuers), _TURN_BARRIER)
        with self.pipeline.consumers(self.order) as feed:
            turns.pass_on(self.f.ping_pong & (turns.mine == turns.count - 1))
            with feed.each_tile() as tile:
                self._tile(feed, tile)
            turns.wait(self.f.ping_pong & (turns.mine == 0))
            self.epilogue.drain()

    def _tile(self, feed: Feed[QueryTile], tile: QueryTile) -> None:
        k, softmax, always = self.k, self.softmax, tile.steps.lo > 0
        softmax.start()
        with k.when(tile.steps > 0):
            self._steps(feed, tile)
            if always:  # during the last product
                self.results.finish_rows(tile)
            self.pv.wait(0, softmax.output)
            feed.release(self.values)
        if not always:
            self.results.finish_rows(tile)
        if known(self.epilogue.overlays & self.epilogue.staged):
            k.comment("Staging lies over the operands.")
            feed.drain()
        self.epilogue.store(softmax.output, softmax.normalised, self.results.window(tile))

    def _steps(self, feed: Feed[QueryTile], tile: QueryTile) -> None:
        """The last product is left in flight."""
        k, qk, pv, softmax = self.k, self.qk, self.pv, self.softmax
        scores, output, holds_queries = softmax.scores, softmax.output, known(qk.a_in_registers)

        def finish_scores(step: ExprLike, masks: bool, pending: int = 0) -> None:
            qk.wait(pending, scores)
            feed.release(self.keys)
            softmax.apply_cap()
            if masks:
                self._mask(tile, step)
            softmax.raise_max(is_first=lift(step).hi == 0)

        feed.acquire(self.queries)
        if holds_queries:
            qk.load_a("queries", scores)
            feed.release(self.queries)
        qk.multiply(scores, feed.acquire(self.keys, 0), TRUE)
        finish_scores(0, self.order.masks_first_step)
        softmax.exponentiate()
        pv.take(scores)
        with k.loop("step", tile.steps, start=1) as step:
            if known(self.f.overlap):
                slot = feed.acquire(self.keys, step)
                self.turns.wait(self.f.ping_pong)
                qk.multiply(scores, slot, TRUE)
                pv.multiply(output, feed.acquire(self.values, step - 1), FALSE)
                self.turns.pass_on(self.f.ping_pong)
                finish_scores(step, self.order.masks_later_steps, pending=1)
                softmax.exponentiate()
                pv.wait(0, output, scores)
                feed.release(self.values)
                pv.take(scores)
                softmax.rescale_output()
            else:  # scores and probabilities are never live together, which saves the registers of the latter
                slot = feed.acquire(self.values, step - 1)
                self.turns.wait(self.f.ping_pong)
                pv.multiply(output, slot, FALSE)
                slot = feed.acquire(self.keys, step)
                pv.wait(0, output)
                feed.release(self.values)
                qk.multiply(scores, slot, TRUE)
                self.turns.pass_on(self.f.ping_pong)
                finish_scores(step, self.order.masks_later_steps)
                softmax.rescale_output()
                softmax.exponentiate()
                pv.take(scores)
        if not holds_queries:
            feed.release(self.queries)
        slot = feed.acquire(self.values, maximum(tile.steps - 1, 0))
        self.value_copy.clear_other_sequences(tile, slot)
        pv.multiply(output, slot, FALSE)

    def _mask(self, tile: QueryTile, step: ExprLike) -> None:
        k, order, sequence, packing = self.k, self.order, tile.sequence, self.f.packing
        first_key, window = order.first_key(tile, step), self.op.window
        gap = self.key_copy.gap(tile) if lift(step).hi == 0 else None
        box, shift = gap or (lift(0), lift(0))

        def seen(row: Expr, col: Expr) -> Callable[[Expr], Expr]:
            def column(name: str, key: Expr) -> Expr:
                return k.let(name, key - first_key - col)

            query = tile.first_query + packing.split(row)[1]
            end, begin = order.keys_end(sequence, query), order.keys_begin(sequence, query)
            stop = column("visible", end + select(end > box, shift, 0))
            start = column("in_window", begin + select(begin > box, shift, 0)) if window else lift(0)
            if gap is None:
                return lambda c: (c < stop) & (c >= start)
            before, after = column("gap", box), column("past_gap", box + shift)
            return lambda c: (c < stop) & (c >= start) & ((c < before) | (c >= after))

        last_query = tile.first_query + (packing.queries - 1)
        cut = first_key + self.f.tile_kv > order.keys_end(sequence, tile.first_query)
        with k.when(cut | (first_key < order.keys_begin(sequence, last_query))):
            self.softmax.mask(seen)

    def rules(self) -> Iterator[Rule]:
        f, by_tma, producers = self.f, self.f.load == "tma", self.roles.producer_warps
        yield Rule(
            "attention_dtype",
            "lowering",
            "The generator has attention in f16 and bf16; FP8 attention is for AMD targets, through iree.",
            lift(f.size == 2),
            detail=lambda _: f"this one is in {self.op.dtype}",
            definition=True,
        )
        spills = resources.no_spills(f.producer_needs, f.roles.producer_registers)
        yield replace(spills, id="no_spills_producer").when(f.roles.producer_registers > 0)
        yield Rule(
            "attention_pipeline",
            "lowering",
            "wgmma is fed by TMA from one producer warpgroup, and mma.sync by its own warps' copies.",
            (by_tma == f.is_wgmma) & (producers == select(f.is_wgmma, PRODUCER_WARPS, 0)),
        )
        sentence = "`overlap` needs wgmma, since only wgmma keeps running while its warps do softmax."
        yield Rule(
            "overlap_is_asynchronous", "hardware", sentence, implies(f.overlap, f.is_wgmma), definition=True
        )
        sentence, several = (
            "Taking turns needs two or more consumer warpgroups.",
            f.is_wgmma & (self.qk.issuers >= 2),
        )
        yield Rule(
            "ping_pong_warpgroups", "lowering", sentence, implies(f.ping_pong, several), definition=True
        )
        sentence = "A block handles several query tiles only if it has producer warps to load ahead."
        yield Rule(
            "tile_loop_has_producers",
            "lowering",
            sentence,
            f.is_wgmma | ((f.grid_order == "flat") & ~f.pair_tiles),
        )

    def live_registers(self) -> tuple[Part, ...]:
        """The allowances are the most that NVRTC 13.0 was seen to need."""
        op, f, keys = self.op, self.f, self.arguments.seq_kv
        rows = f.warp_tile_q * 4 // f.qk.lanes  # a row is spread over four lanes
        scores, outputs = rows * f.warp_tile_kv // 4, rows * f.dim_v // 4
        # With exactly two steps the loop is compiled away, and the two steps' accumulators are live together.
        unrolled = f.is_wgmma & (f.tile_kv < keys.lo) & (2 * f.tile_kv >= keys.hi) & ~f.merges
        unrolled &= not op.causal and not op.ragged
        # Probabilities replace the scores, unless the two overlap or there is no loop to keep them apart.
        both = f.overlap | (f.is_wgmma & (f.tile_kv >= keys.hi))
        # Narrow panels and narrow copies leave the compiler more distinct addresses to keep.
        span = minimum(*(panel_span(dim * f.size, f.swizzle) for dim in (f.cols_qk, f.cols_v)))
        for_mma = (
            select((span == BANK_LINE_BYTES) & (f.vector * f.size == CHUNK_BYTES), 56, 68) + f.dim_qk // 32
        )
        for_wgmma = (32 if op.causal or op.ragged else 22) + (6 if op.ranges else 0)
        return (
            Part("output accumulators", outputs),
            Part("the second step's accumulators", select(unrolled, scores + outputs, 0)),
            Part("scores", scores),
            Part("probabilities", select(both & f.p_in_registers, scores // 2, 0)),
            Part("queries", select(f.q_in_registers, rows * (f.dim_qk * f.size) // 16, 0)),
            Part("row statistics", rows * 3),
            Part("addresses, counters and fragments", select(f.is_wgmma, for_wgmma, for_mma)),
        )

    def work(self) -> Work:
        f = self.f
        reloads = select(f.is_wgmma & f.q_in_registers, 0, 1)  # else the last tile held the buffer to its end
        starved = maximum(f.producer_needs - f.roles.producer_registers, 0)
        return super().work() + Work(
            spilled_registers=select(f.roles.producer_registers > 0, starved, 0),
            overlaps=f.overlap,
            takes_turns=f.ping_pong,
            reread=select(f.q_in_registers, 0, f.tile_q * f.dim_qk),
            skews=lift(1),
            reloads=reloads,
        )

    def pruning(self) -> Iterator[Rule]:
        return self.f.pruning()

    def cases(self) -> tuple[Expr, ...]:
        return self.f.is_wgmma, ~self.f.is_wgmma

    def derived(self) -> dict[str, Expr]:
        return {"family": self.f.qk.family}

    def describe(self) -> str:
        f = self.f
        return (
            f"{self.op} on {self.target.name}\n"
            f"{f.tile_q} queries x {f.tile_kv} keys a step, by {f.qk.chosen.name} and {f.pv.chosen.name}"
        )
