"""Where a tile's results go: to the outputs, or to a workspace from which a later launch merges the slices."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tileproof.constraints.expr import TRUE, Expr, ceil_div, implies, lift, minimum, select
from tileproof.constraints.families import binding
from tileproof.constraints.rule import Rule
from tileproof.planner.ir.builder import Builder, RegisterArray
from tileproof.planner.ir.program import Program
from tileproof.planner.ir.values import Value, apply, choose
from tileproof.planner.kernels.attention.arguments import Arguments
from tileproof.planner.kernels.attention.fields import AttentionFields
from tileproof.planner.kernels.attention.rows import QueryTile, RowWindow
from tileproof.planner.kernels.attention.softmax import LOWEST, TINY, Softmax
from tileproof.planner.kernels.attention.work_table import WorkTable
from tileproof.planner.tile.axes import digits
from tileproof.planner.tile.cost import Work
from tileproof.planner.tile.epilogue import PARTIAL_BYTES, STAGING_ROWS
from tileproof.planner.tile.fields import known
from tileproof.planner.tile.fragments import converted
from tileproof.planner.tile.program import GlobalTensor, TilePart

_THREADS = 128
_SLICES_IN_FLIGHT = 16


@dataclass(eq=False)
class Output(GlobalTensor):
    def work(self) -> Work:
        """The order of the tiles counts the traffic."""
        return Work()


@dataclass(eq=False)
class Results(TilePart):
    """A slice leaves its sums as they are, with each row's max and sum. They are merged in the slices' order."""

    f: AttentionFields
    arguments: Arguments
    table: WorkTable
    softmax: Softmax

    def __post_init__(self) -> None:
        super().__post_init__()
        t, f, op, shapes, seq_q = self.t, self.f, self.f.op, self.arguments.shapes, self.arguments.seq_q
        self.out = Output(t, "out", op.out_dtype, shapes["out"], "output", partial=op.varlen)
        self.lse = (
            Output(t, "lse", "f32", shapes["lse"], "output", partial=op.varlen, align=4) if op.lse else None
        )
        entries = select(f.work_table, self.table.slots, op.size("batch") * f.split_kv)
        rows = (entries, lift(op.heads), select(f.work_table, minimum(f.packing.queries, seq_q), seq_q))
        self.sums, self.statistics = (
            GlobalTensor(t, name, "f32", (*rows, lift(width)), "workspace", when=f.merges)
            for name, width in (("partial_sums", op.head_dim_v), ("partial_statistics", 2))
        )
        self._width = math.gcd(op.head_dim_v, 4)
        self._threads = math.prod(shapes["out"], start=lift(1)) // self._width

    def rules(self) -> Iterator[Rule]:
        f, store = self.f, self.f.store
        sentence = "Slices of the keys store their sums straight from registers."
        yield Rule(
            "split_kv_store", "lowering", sentence, implies(f.merges, store == "direct"), definition=True
        )
        sentence = "A TMA store writes 16 queries of one head, unmasked: no `varlen`, and no padded heads."
        runs = (f.packing.queries % STAGING_ROWS == 0) & (f.tile_heads <= f.packing.group)
        whole = ((f.tile_heads == 1) | runs) & (not f.op.varlen)
        yield Rule("tma_store_rows", "lowering", sentence, implies(store == "tma", whole))
        (rule,) = binding.grid_rules(self.t.target.limits.grid, [ceil_div(self._threads, _THREADS)])
        sentence = "The grid of the launch `merge` is within its limit."
        yield replace(rule, id="grid_merge", kind="lowering", sentence=sentence).when(f.merges)

    def work(self) -> Work:
        f, slices = self.f, select(self.f.merges, self.f.split_kv, 0)
        rows = slices * (f.op.size("batch") * f.op.heads * self.arguments.seq_q)
        return Work(
            passes=select(f.merges, 1, 0),
            partial_bytes=rows * (f.op.head_dim_v * PARTIAL_BYTES),
            merged_slices=slices,
            merged_rows=rows,
        )

    # In the main launch.

    def window(self, tile: QueryTile) -> RowWindow:
        f, target = self.f, self.sums if known(self.f.merges) else self.out
        return RowWindow.of(
            target.ir, lambda row: self._place(tile, row), tile.part * f.dim_v, f.split_v * f.dim_v
        )

    def _place(self, tile: QueryTile, row: Expr) -> tuple[tuple[Expr, ...], Expr]:
        f, packing = self.f, self.f.packing
        (head, query), (at, inside) = packing.split(row), packing.place(tile, row)
        if not known(f.work_table):
            return ((tile.entry, *at[1:]) if known(f.merges) else at), inside
        if not known(f.merges):
            return at, (head < packing.real_heads) & self.table.owns(tile.entry, at[0])
        inside = (head < packing.real_heads) & (query < self.sums.shape[2])
        return (tile.entry, tile.first_head + head, query), inside

    def finish_rows(self, tile: QueryTile) -> None:
        """Stores what there is of each row beside its sums, and gives the softmax the row's last factor."""
        k, f = self.k, self.f

        def finish(row: Expr, leads: Expr, row_max: Value, row_sum: Value) -> Value | float:
            writes, head = leads & (tile.part == 0), tile.first_head + f.packing.split(row)[0]
            at, inside = self._place(tile, row) if self.lse or known(f.merges) else ((), TRUE)
            if not known(f.merges):
                return self._normaliser(k, head, row_max, row_sum, at, inside & writes)
            pair = k.registers("statistics", "f32", 2)
            pair[0], pair[1] = row_max, row_sum
            k.store(self.statistics.ir[(*at, 0)], pair.part(), inside & writes)
            return 1.0

        self.softmax.finish(finish)

    def _normaliser(
        self, k: Builder, head: Expr, row_max: Value, row_sum: Value, at: tuple[Expr, ...], writes: Expr
    ) -> Value:
        """What a row's sums are multiplied by. A row that saw no key has sums of zero, and stays zero."""
        op, share = self.f.op, None
        if op.sinks:
            sink = k.read(self.arguments.use(k, "sinks")[head], head < op.heads) * math.log2(math.e)
            both = apply("max_nan", row_max, sink)
            share = apply("exp2", row_max - both)
            row_max, row_sum = both, row_sum * share + apply("exp2", sink - both)
        if self.lse:
            k.write(k.use(self.lse.ir)[at], self.softmax.log_sum(row_max, row_sum), writes)
        inverse = apply("rcp", apply("max", row_sum, TINY))
        return inverse if share is None else inverse * share

    # The merge.

    def program(self) -> Program:
        """Each thread has a few columns of one row."""
        f, width = self.f, self._width
        grid, overlaps = ceil_div(self._threads, _THREADS), self.t.target.has("dependent_launch")
        k = Builder("merge", grid, _THREADS, dependent_launch=overlaps)
        out, index = k.use(self.out.ir), k.let("index", k.block_x * _THREADS + k.thread)
        with k.when(index < self._threads):
            per_row = f.op.head_dim_v // width
            at = tuple(k.let("at", each) for each in digits(index // per_row, out.shape[:-1]))
            col = k.let("col", index % per_row * width)
            if known(f.work_table):
                token = at[0] if f.op.varlen else at[0] * self.arguments.seq_q + at[2]
                first, count, query = self.table.slices_of(k, token)
            else:
                first, count, query = at[0] * f.split_kv, f.split_kv, at[2]
            sums, row = self._merged(k, first, count, (at[1], query), col)
            factor = k.registers("factor", "f32")
            factor[0] = self._normaliser(k, at[1], row[0], row[1], at, col == 0)
            result = converted(k, out.dtype, lambda e: sums[e] * factor[0], lift(0), width)
            k.store(out[(*at, col)], result.part())
        return k.program()

    def _merged(
        self, k: Builder, first: Expr, count: Expr, at: tuple[Expr, Expr], col: Expr
    ) -> tuple[RegisterArray, RegisterArray]:
        """The sums of `count` slices, and the row's max and sum. Many load at once, so that one latency shows."""
        width, batch = self._width, min(count.hi, _SLICES_IN_FLIGHT)
        partial_sums, statistics = k.use(self.sums.ir), k.use(self.statistics.ir)
        sums, row = k.registers("sums", "f32", width), k.registers("row", "f32", 2)
        sums.fill(0)
        row[0], row[1] = LOWEST, 0
        with k.loop("first_slice", count, step=batch) as done:
            parts, rows = k.registers("parts", "f32", batch * width), k.registers("rows", "f32", batch * 2)
            with k.unrolled("i", batch) as i:
                entry, there = first + done + i, done + i < count
                k.load(rows.part(i * 2, 2), statistics[(entry, *at, 0)], there)
                k.load(parts.part(i * width, width), partial_sums[(entry, *at, col)], there)
            top, share = k.registers("top", "f32"), k.registers("share", "f32")
            top[0] = row[0]
            with k.unrolled("i", batch) as i:
                rows[i * 2] = choose(done + i < count, rows[i * 2], LOWEST)
                top[0] = apply("max", top[0], rows[i * 2])
            share[0] = apply("exp2", row[0] - top[0])
            row[0], row[1] = top[0], row[1] * share[0]
            with k.unrolled("e", width) as e:
                sums[e] = sums[e] * share[0]
            with k.unrolled("i", batch) as i:
                share[0] = apply("exp2", rows[i * 2] - top[0])
                row[1] = apply("fma", rows[i * 2 + 1], share[0], row[1])
                with k.unrolled("e", width) as e:
                    sums[e] = apply("fma", parts[i * width + e], share[0], sums[e])
        return sums, row
