"""The model of Attention on AMD GPUs. Each wave owns whole rows of the scores and of the output."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from tileproof.constraints.expr import Expr, ceil_div, lift, maximum, minimum, select, total
from tileproof.constraints.families import chaining
from tileproof.constraints.families.tiling import divides
from tileproof.constraints.formulation import Formulation
from tileproof.constraints.layout import Layout
from tileproof.constraints.layout_algebra import with_runs_along_rows
from tileproof.constraints.rule import Kind, Part, Rule, either, pruning
from tileproof.planner.backends.iree.workgroup import (
    Workgroup,
    instruction_field,
    iree_padding,
    operand_copies,
)
from tileproof.planner.backends.plain import PlainTile, lay_out, plain_attention
from tileproof.planner.operations import Attention
from tileproof.planner.tile.cost import Work
from tileproof.planner.tile.fields import Fields
from tileproof.targets import instructions
from tileproof.targets.dtypes import bits, itemsize
from tileproof.targets.instruction import Instruction
from tileproof.targets.target import Target

_COPY_BITS = 128


def _shared_copy(tile: PlainTile, threads: Expr) -> Rule:
    """IREE cuts a tile into vectors and lays the threads over them, along a row first."""
    widest, elements = _COPY_BITS // tile.bits, tile.rows * tile.length
    even = maximum(minimum(elements // threads, widest), 1)
    vector = select(elements % threads == 0, select(tile.length % even == 0, even, 1), widest)
    across = maximum(tile.length // vector, 1)
    down = maximum(threads // across, 1)
    fits = (across % threads == 0) | (
        (threads % across == 0) & ((tile.rows % down == 0) | (down % tile.rows == 0))
    )
    return Rule(
        f"iree_copy_{tile.name}",
        "lowering",
        f"The threads that copy {tile.label} to LDS cover its rows and columns evenly.",
        (tile.length % vector == 0) & fits,
        detail=lambda value: (
            f"{value(threads):,} threads do not tile {value(tile.rows):,} rows of "
            f"{value(tile.length):,} elements, read {value(vector)} at a time"
        ),
    )


class _Attention:
    def __init__(self, op: Attention, target: Target, moves_rows: bool) -> None:
        self.op, self.target, self.bits = op, target, bits(op.dtype)
        self.available = instructions(target, op.dtype, "f32")
        self._decide()
        self.problems = op.size("batch") * op.kv_heads
        self.rows = op.size("seq_q") * (op.heads // op.kv_heads)
        self.grid = self.problems * ceil_div(self.rows, self.tile_q) * (op.head_dim_v // self.tile_v)
        self.mask_bytes = self.rows * op.size("seq_kv") if op.causal else lift(0)
        self.same_rows = self._rows_agree("preference" if moves_rows else "lowering")
        self.operands = [
            PlainTile("q", "Q", self.tile_q, lift(op.head_dim), self.bits),
            PlainTile("k", "K", self.tile_kv, lift(op.head_dim), self.bits),
            PlainTile("v", "V", self.tile_kv, self.tile_v, self.bits),
        ]
        self.scores = PlainTile(
            "scores", "scores", self.tile_q, self.tile_kv, self.bits, 1 - self.in_registers
        )
        converts = select(self.same_rows.holds, 0, 1)
        statistics = (
            PlainTile(f"row_{name}", f"row {name}", lift(1), self.tile_q, 32, converts)
            for name in ("maxima", "sums")
        )
        tiles = [*self.operands, self.scores, *statistics]
        self.padding = iree_padding(tiles, target)
        self.shared = lay_out(tiles, self.padding, 16)

    def _decide(self) -> None:
        fields, op = Fields(), self.op
        number = fields.number
        # IREE's copies need a thread count that a row's vectors divide: three waves for 96, five for 80.
        odd = max(dim // (dim & -dim) for dim in (op.head_dim, op.head_dim_v))
        odd = odd if odd <= 15 else 1
        warps = [count * odd for count in (4, 8, 2, 1) if count * odd <= 16]
        rows = [count * odd for count in (128, 256, 64, 32, 16) if count * odd <= 384]
        self.tile_q = number("tile_q", 1, 4096, rows, "Queries in a block's tile.")
        self.tile_kv = number("tile_kv", 1, 4096, (64, 128, 32, 16), "Keys in one step of the main loop.")
        widths = [op.head_dim_v]
        while widths[-1] >= 128 and widths[-1] % 32 == 0:
            widths.append(widths[-1] // 2)
        meaning = "Columns of the output in one workgroup. Each such part computes the scores again."
        self.tile_v = fields.one_of("tile_v", widths, meaning)
        self.qk = instruction_field(
            fields, "qk_instruction", self.available, "The instruction for the scores."
        )
        self.pv = instruction_field(
            fields, "pv_instruction", self.available, "The instruction for the output."
        )
        self.group = Workgroup(fields, self.target, warps)
        meaning = "Whether both products are computed transposed, which makes the scores the right operand."
        self.transposed = number("transposed", 0, 1, (0, 1), meaning)
        meaning = "Whether the scores reach the second product without going through LDS."
        self.in_registers = number("scores_in_registers", 0, 1, (1, 0), meaning)

    def _layouts(self, pick: Callable[[Instruction], Layout]) -> dict[str, Layout]:
        return {name: pick(item) for name, item in self.available.items()}

    def _rows_agree(self, kind: Kind) -> Rule:
        plain, swapped = self._layouts(lambda item: item.d), self._layouts(lambda item: item.d.transposed())
        rules = (chaining.same_rows(self.qk.var, each, self.pv.var, each, kind) for each in (plain, swapped))
        return either(self.transposed == 0, *rules)

    def _scores_feed(self) -> Rule:
        """On these GPUs a right operand is a left one transposed."""
        qk, pv, results = self.qk.var, self.pv.var, self._layouts(lambda item: item.d)
        left = self._layouts(lambda item: with_runs_along_rows(item.a))
        right = {name: layout.transposed() for name, layout in left.items()}
        plain = chaining.feeds_operand(qk, results, pv, left, "lowering", "left")
        swapped = chaining.feeds_operand(qk, results, pv, right, "lowering", "right")
        sentence = (
            "Scores that stay in registers are already in the lanes that the second product reads them from."
        )
        return replace(either(self.transposed == 0, plain, swapped), id="score_layout", sentence=sentence)

    def rules(self) -> Iterator[Rule]:
        op, group, kept = self.op, self.group, self.in_registers == 1
        (qk_m, qk_n, qk_k), (pv_m, pv_n, pv_k) = self.qk.shape, self.pv.shape
        yield self.qk.exists(self.target, op.dtype)
        yield plain_attention(op)
        rows = maximum(qk_m, pv_m)
        sentence = "`tile_q` is a multiple of the instruction's rows."
        yield divides("tile_q_instructions", "hardware", sentence, rows, self.tile_q).implied("warp_rows")
        sentence = "Each wave's rows of the scores are a multiple of the instruction's rows."
        yield divides("warp_rows", "lowering", sentence, group.warps * rows, self.tile_q)
        sentence = "`tile_kv` is a multiple of the keys that each product's instruction takes."
        yield divides("tile_kv_instructions", "hardware", sentence, maximum(qk_n, pv_k), self.tile_kv)
        sentence = "IREE does not pad a head, so {} is a multiple of the instruction's size."
        yield divides("iree_head_dim", "lowering", sentence.format("head_dim"), qk_k, op.head_dim)
        yield divides("iree_head_dim_v", "lowering", sentence.format("head_dim_v"), pv_n, self.tile_v)
        sentence = "IREE is given only whole key tiles; how it masks a partial one has not been confirmed."
        yield divides("iree_seq_kv", "lowering", sentence, self.tile_kv, op.size("seq_kv"))
        yield from (_shared_copy(tile, group.threads) for tile in self.operands)
        feeds = self._scores_feed()
        yield feeds.when(kept)
        sentence = "IREE keeps the scores in registers wherever their layout allows."
        yield Rule("iree_keeps_scores", "lowering", sentence, kept | ~feeds.holds, definition=True)
        yield self.same_rows
        yield from (group.no_bank_conflicts(tile, self.padding, self.qk) for tile in self.operands[1:])

    def live_registers(self) -> tuple[Part, ...]:
        """Per lane. The terms for IREE's copies are bounds on what its compiled kernels used."""
        op, group, lanes = self.op, self.group, self.target.warp_size
        rows = ceil_div(self.tile_q, group.warps)
        scores = ceil_div(rows * self.tile_kv, lanes)
        held = Part("output accumulators", ceil_div(rows * self.tile_v, lanes)), Part("scores", scores)
        per_word = 32 * lanes // (self.bits * operand_copies(self.qk))
        loads = ceil_div(self.loaded_bytes, 4 * group.threads) * select(group.stages > 2, 2, 1)
        # A lane keeps the statistics of every row that it holds a part of.
        lanes_per_row = select(self.transposed == 1, 4, maximum(self.qk.shape[1], self.pv.shape[1]))
        return (
            *held,
            Part("probabilities and mask", scores),
            Part("Q fragments", ceil_div(rows * op.head_dim, per_word)),
            Part("K or V fragments", ceil_div(self.tile_kv * maximum(op.head_dim, self.tile_v), per_word)),
            Part("loads in flight", loads),
            Part("row statistics", 4 * ceil_div(rows * lanes_per_row, lanes)),
            Part("addresses", lift(48)),
        )

    @property
    def loaded_bytes(self) -> Expr:
        """Of K and V, in one step."""
        return self.tile_kv * (self.op.head_dim + self.tile_v) * (self.bits // 8)

    def work(self) -> Work:
        op, group, target, loaded = self.op, self.group, self.target, self.loaded_bytes
        scores, size, moves_rows = (
            self.tile_q * self.tile_kv,
            self.bits // 8,
            select(self.same_rows.holds, 0, 1),
        )
        reads = (
            loaded * group.warps * self.operands[1].bank_ways(self.padding, group.swizzle, self.qk, target)
        )
        steps, mask = ceil_div(op.size("seq_kv"), self.tile_kv), select(self.mask_bytes > 0, scores, 0)
        stored = self.tile_q * (op.head_dim * size + self.tile_v * itemsize(op.out_dtype))
        return group.loop(
            self.grid, steps, loaded + mask, stored, self.live_registers(), self.shared.end
        ) + Work(
            math_clocks=self.qk.clocks(scores * op.head_dim, target)
            + self.pv.clocks(scores * self.tile_v, target),
            shared_bytes=reads + 2 * self.scores.nbytes + moves_rows * self.tile_q * 16,
            scores=scores,
            rescaled=self.tile_q * self.tile_v,
            # Untransposed, a row lies across 16 or 32 lanes, and reducing it takes that many more shuffles.
            statistics=self.tile_q * (2 - self.transposed),
            barriers=4 - 2 * self.in_registers + 2 * moves_rows,
            dram_bytes=total(self.elements()) * size,
            passes=select(self.mask_bytes > 0, 1, 0),
            repacked_bytes=self.mask_bytes // 2,
        )

    def elements(self) -> list[Expr]:
        """Of Q, K, V and the output."""
        dims = (self.op.head_dim, self.op.head_dim_v)
        return [
            self.problems * length * dim for length in (self.rows, self.op.size("seq_kv")) for dim in dims
        ]


def attention_model(op: Attention, target: Target, moves_rows: bool = True) -> Formulation:
    """`moves_rows`: the release can pass row statistics between unlike accumulators, through LDS."""
    attention = _Attention(op, target, moves_rows)
    live = total(part.amount for part in attention.live_registers())
    return attention.group.model(
        op,
        rules=attention.rules(),
        shared=attention.shared,
        live=attention.live_registers(),
        grid=attention.grid,
        largest_tensor=maximum(*attention.elements(), attention.mask_bytes),
        workspace_bytes=attention.mask_bytes,
        derived={"padding": attention.padding},
        work=attention.work,
        pruning=[
            pruning(
                "narrowest_if_spilling",
                "A kernel that may spill has the narrowest output tile.",
                (live <= attention.group.registers) | (attention.tile_v == attention.tile_v.lo),
            )
        ],
    )
