"""An attention schedule's fields, and where among their values `plan` looks first."""

import math
from collections.abc import Iterator

from tileproof.constraints.expr import Expr, ExprLike, implies, lift, round_up, select, table
from tileproof.constraints.families.banks import by_case
from tileproof.constraints.rule import Rule, pruning
from tileproof.planner.kernels.attention.rows import Packing
from tileproof.planner.operations import Attention
from tileproof.planner.tile.fields import NO_INSTRUCTION, Fields, InstructionChoice
from tileproof.planner.tile.roles import role_fields
from tileproof.planner.tile.tiles import CHUNK_BYTES, panel_span
from tileproof.targets import instructions
from tileproof.targets.dtypes import itemsize
from tileproof.targets.target import Target

PRODUCER_WARPS = 4  # setmaxnreg moves whole warpgroups
_DIM_UNIT_BYTES = 32  # head dims are padded with zeros to the depth of one instruction
_SLICES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128)
_WIDEST_OUTPUT = 256  # columns whose sums a thread's registers hold
_KV_TILES = (128, 64, 176, 192, 160, 144, 112, 96, 80, 48, 32, 16)
DIM_UNITS = (16, 32, 64)
MEANINGS = {
    "tile_heads": "Query heads of one KV head that share a tile. Each gets `tile_q / tile_heads` rows.",
    "split_kv": "Slices of a tile's keys, each for another block. A later launch merges them in order.",
    "work_table": "Whether an earlier launch balances the work by the sequences' lengths.",
    "split_v": "Parts of the output's columns, each for another block, which computes the scores again.",
    "dim_unit": "Shared rows of Q, K and V are padded to a multiple of this many elements, to load faster.",
}


def v_parts(op: Attention) -> tuple[int, ...]:
    return (1,) if op.head_dim_v <= _WIDEST_OUTPUT else (1, 2, 4, 8)


def padded_dims(op: Attention, unit: ExprLike, parts: ExprLike) -> tuple[Expr, Expr]:
    """The head dims of Q and K, and of one part of V, rounded up to `unit` and to whole instructions."""

    def padded(dim: int, unit: int) -> int:
        return int(round_up(dim, max(unit, _DIM_UNIT_BYTES // itemsize(op.dtype))))

    widths = [
        (
            lift(unit) == each,
            table(lift(parts), {n: padded(-(-op.head_dim_v // n), each) for n in v_parts(op)}),
        )
        for each in DIM_UNITS
    ]
    dim_qk = table(lift(unit), {each: padded(op.head_dim, each) for each in DIM_UNITS})
    return dim_qk, by_case(widths[:-1], widths[-1][1])


class AttentionFields:
    """Each field is an attribute of its own name."""

    def __init__(self, fields: Fields, op: Attention, target: Target) -> None:
        self.op, self.target, self.size = op, target, itemsize(op.dtype)
        parts = v_parts(op)
        self._parts = [n for n in parts if n * _WIDEST_OUTPUT >= op.head_dim_v][:2] or [parts[-1]]
        # Rows that are whole 64-byte panels gain nothing from padding.
        units = DIM_UNITS if math.gcd(op.head_dim, op.head_dim_v) % 32 else DIM_UNITS[:1]
        self._units = list({padded_dims(op, unit, 1): unit for unit in units[::-1]}.values())[::-1]
        self._tiling(fields)
        self._division(fields)
        self._pipeline(fields)
        self._memory(fields)

    def _tiling(self, add: Fields) -> None:
        heights = (128, 64, *[192] * ("wgmma" in self.target.instruction_sets), 256, 32, 16)
        self.tile_q = add.number("tile_q", 1, 4096, heights, "Queries in a block's tile.")
        self.tile_kv = add.number("tile_kv", 1, 4096, _KV_TILES, "Keys in one step of the main loop.")
        issuer = "of one issuing warp or warpgroup."
        self.warp_tile_q = add.number("warp_tile_q", 1, 4096, (64, 32, 16), f"Queries {issuer}")
        self.warp_tile_kv = add.number("warp_tile_kv", 1, 4096, _KV_TILES, f"Keys {issuer}", False)
        offered = instructions(self.target, self.op.dtype)
        deepest = max((item.k for item in offered.values()), default=0)
        # The widest wgmma that starts and ends on the panels of V at its widest swizzle.
        v_widths = []
        for dim in (int(padded_dims(self.op, DIM_UNITS[0], parts)[1]) for parts in self._parts):
            panel = int(panel_span(dim * self.size)) // self.size
            v_widths += [n for n in range(256, 0, -8) if dim % n == 0 and n % panel == 0][:1]

        def instruction(name: str, widths: list[int], meaning: str) -> InstructionChoice:
            search = [
                key
                for key, item in sorted(offered.items(), key=lambda pair: -pair[1].n)
                if item.k == deepest and (item.family == "mma" or item.n in widths)
            ]
            return InstructionChoice(
                add.one_of(name, list(offered) or [NO_INSTRUCTION], meaning, search or None), offered
            )

        self.qk = instruction("qk_instruction", list(_KV_TILES), "Multiplies queries by keys.")
        self.pv = instruction("pv_instruction", v_widths, "Multiplies probabilities by values.")
        self.is_wgmma, trades = self.qk.is_a("wgmma"), self.target.has("setmaxnreg")
        self.roles = role_fields(
            add,
            warps=(12, 16, 8, 4, 2, 1) if trades else (4, 8, 2, 1),
            producer_warps=(PRODUCER_WARPS, 0) if trades else (0,),
            registers=(255, 168, 128),
            producer_registers=(0, 24, 32, 40) if trades else (0,),
            consumer_registers=(0, 240, 232, 160) if trades else (0,),
        )

    def _division(self, add: Fields) -> None:
        """Long runs of queries fill the GPU as they are, and for those the search leaves these choices out."""
        op, group = self.op, self.op.heads // self.op.kv_heads
        batch, seq_q, seq_kv = (op.size(name) for name in ("batch", "seq_q", "seq_kv"))
        most = min(1 << (group - 1).bit_length(), 128)
        packs = seq_q.lo < 256 or op.ragged or op.window
        heads = [
            n for n in (most, most // 2, group & -group) if n and packs and (n >= group or group % n == 0)
        ]
        self.tile_heads = add.number("tile_heads", 1, 256, dict.fromkeys((1, *heads)), MEANINGS["tile_heads"])
        self.packing = Packing(op, self.tile_q, self.tile_heads)
        tiles = batch.lo * op.kv_heads * -(-seq_q.lo * group // 128)
        room = max(8 * self.target.sm_count // tiles, 2 * op.ragged) if seq_q.lo < 256 else 1
        slices = [n for n in _SLICES if n == 1 or n <= min(room, seq_kv.hi // 64)]
        self.split_kv = add.number("split_kv", 1, 1024, slices, MEANINGS["split_kv"])
        self.merges = self.split_kv > 1
        tables = (1,) if op.varlen else (0, 1) if op.ragged and batch.hi > 1 else (0,)
        self.work_table = add.one_of("work_table", (0, 1), MEANINGS["work_table"], tables) == 1
        self.split_v = add.one_of("split_v", v_parts(op), MEANINGS["split_v"], self._parts)
        unit = add.one_of("dim_unit", DIM_UNITS, MEANINGS["dim_unit"], self._units)
        self.dim_qk, self.dim_v = padded_dims(op, DIM_UNITS[0], self.split_v)
        self.cols_qk, self.cols_v = padded_dims(op, unit, self.split_v)

    def _pipeline(self, add: Fields) -> None:
        places = ("registers", "shared")
        self.stages = add.number(
            "stages", 1, 64, (2, 3, 1), "Shared buffers for keys, and as many for values."
        )
        meaning = "Where the first product reads the queries from."
        self.q_in_registers = add.one_of("q_operand", places, meaning) == "registers"
        meaning = "Where the second product reads the probabilities from."
        self.p_in_registers = add.one_of("p_operand", places, meaning) == "registers"
        meaning = "Whether a step's softmax runs during the second product of the step before."
        self.overlap = add.one_of("overlap", (0, 1), meaning) == 1
        meaning = "Whether warpgroups take turns on the tensor cores, by named barriers."
        self.ping_pong = add.one_of("ping_pong", (0, 1), meaning, (1, 0)) == 1
        meaning = "One block for each work item, or resident blocks that loop."
        self.grid_order = add.one_of("grid_order", ("flat", "persistent"), meaning)
        meaning = "Whether a work item is a late and an early query tile, which evens out causal work."
        self.pair_tiles = add.one_of("pair_tiles", (0, 1), meaning, (0, 1) if self.op.causal else (0,)) == 1

    def _memory(self, add: Fields) -> None:
        op, widths = self.op, (1, 2, 4, 8, 16)
        vector = math.gcd(op.head_dim, op.head_dim_v, CHUNK_BYTES // self.size)
        paths = ("tma", "async") if vector * self.size >= 4 and self.target.has("cp_async") else ("sync",)
        meaning = "How queries, keys and values reach shared memory."
        self.load = add.one_of("load", ("tma", "async", "sync"), meaning, paths)
        self.vector = add.one_of("vector", widths, "Elements in one load.", (vector,), False)
        meaning = "The widest swizzle of the operand tiles, in bytes."
        self.swizzle = add.one_of("swizzle", (0, 32, 64, 128), meaning, (128,), False)
        self.store = add.one_of("store", ("tma", "staged", "direct"), "How the output reaches global memory.")
        meaning = "The widest row of a staging buffer, in bytes."
        self.store_swizzle = add.one_of("store_swizzle", (128, 64, 32), meaning, (128, 64), False)
        vector = math.gcd(op.head_dim_v, CHUNK_BYTES // itemsize(op.out_dtype))
        self.vector_out = add.one_of("vector_out", widths, "Elements in one store.", (vector,), False)
        meaning = "The width of an element's offset in its tensor."
        self.index_bits = add.one_of("index_bits", (32, 64), meaning, shapes_kernel=False)

    @property
    def producer_needs(self) -> Expr:
        """Registers. Sizes given at launch need run-time divisions, and a single slot's addresses are all kept."""
        if self.op.ragged:
            return lift(40)
        plain = ~self.merges & (self.split_v == 1) & (not self.op.ranges and not self.op.window)
        return select(self.stages == 1, 8, 0) + select(plain, 24, 32)

    def pruning(self) -> Iterator[Rule]:
        roles, wgmma = self.roles, self.is_wgmma
        widest = (self.qk.shape[1] == self.tile_kv) & (self.tile_kv >= 32)
        yield pruning("widest_wgmma", "One wgmma covers the warp tile's width.", implies(wgmma, widest))
        small = (self.warp_tile_q <= 32) & self.tile_kv.is_in((16, 32, 64, 128)) & (self.tile_q != 192)
        yield pruning(
            "mma_tiles", "With mma.sync, tiles are powers of two and warp tiles are small.", wgmma | small
        )
        sentence = (
            "With mma.sync, P stays in registers, whole results are staged, and there are at most two stages."
        )
        yield pruning(
            "mma_attention",
            sentence,
            wgmma | (self.p_in_registers & ((self.store == "staged") | self.merges) & (self.stages <= 2)),
        )
        sentence = "A direct store leaves `store_swizzle` at 128."
        yield pruning(
            "unused_store_swizzle", sentence, implies(self.store == "direct", self.store_swizzle == 128)
        )
        two, three, lean = wgmma & (roles.warps == 12), wgmma & (roles.warps == 16), self.producer_needs <= 24
        yield pruning(
            "register_split",
            "Two or three consumer warpgroups take all the registers that the producers can spare.",
            (roles.consumer_registers == select(two, select(lean, 240, 232), select(three, 160, 0)))
            & (roles.producer_registers == select(two, select(lean, 24, 40), select(three, 32, 0))),
        )
        most = roles.registers == select(two, 168, select(three, 128, 255))
        yield pruning(
            "all_registers",
            "A wgmma kernel takes all the registers that its warps can have.",
            implies(wgmma, most),
        )
