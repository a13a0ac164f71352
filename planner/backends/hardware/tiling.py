"""How tiles are cut into instructions, and what their layouts allow. A user's model that extends an
operation has these fields and rules too.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from tileproof.constraints.errors import InputError
from tileproof.constraints.expr import (
    TRUE,
    Expr,
    ExprLike,
    Scalar,
    ceil_div,
    implies,
    lift,
    maximum,
    select,
    table,
)
from tileproof.constraints.families import chaining
from tileproof.constraints.families.tiling import divides, tile_hierarchy
from tileproof.constraints.layout import Layout
from tileproof.constraints.layout_algebra import with_runs_along_rows
from tileproof.constraints.rule import Part, Rule, either, limit
from tileproof.planner.backends.base import registered
from tileproof.planner.operations import Attention, Operation
from tileproof.planner.tile.fields import NO_INSTRUCTION, SWAPPED, Fields, InstructionChoice, with_swapped
from tileproof.targets import instructions
from tileproof.targets.dtypes import bits
from tileproof.targets.instruction import Instruction
from tileproof.targets.target import Target

_LARGEST_TILE = 16384
_TILES = (128, 256, 64, 192, 32, 16)
_SIDES = (*_TILES, 96, 48, 24, 8)  # each warp tile that is searched can be a whole block's too
_WARP_TILES = (64, 128, 256, 32, 16, 192, 8)
_WARPGROUP = 4  # warps
_DIM_UNIT_BITS = 256  # on NVIDIA, a head is padded with zeros to the depth of one instruction
_ISSUER = "of the warp, warpgroup or, with tcgen05, block that issues the instruction."


@dataclass(frozen=True, eq=False)
class Multiplier(InstructionChoice):
    """An instruction field. Its own values may include some that the GPU lacks, which `var` never takes."""

    field: Expr

    @staticmethod
    def of(
        fields: Fields, name: str, offered: Mapping[str, Instruction], meaning: str, along: str = ""
    ) -> Multiplier:
        """Only those are searched whose width divides a searched value of the tile field that they lie `along`."""

        def merit(key: str) -> tuple[int, ...]:
            item = offered[key]
            plain = not key.endswith(SWAPPED)
            return plain, item.macs_per_sm_clock or 0, -item.blocks, item.lanes, item.k, item.m, item.n

        names = sorted(offered, key=merit, reverse=True) or [NO_INSTRUCTION]
        sides = [int(side) for side in fields.all[along].search] if along else []
        fitting = [
            key
            for key in names
            if key in offered
            and not key.endswith(SWAPPED)
            and any(side % offered[key].n == 0 for side in sides)
        ]
        var = field = fields.one_of(name, names, meaning, fitting or None)
        usable = [value for value in field.domain if value in offered]
        if len(usable) < len(field.domain):
            var = table(field, {v: v if v in usable else [*usable, NO_INSTRUCTION][0] for v in field.domain})
        return Multiplier(var, {value: offered[value] for value in usable}, field)

    def each(self, read: Callable[[Instruction], Scalar], without: Scalar) -> Expr:
        return table(
            self.var, {name: read(item) for name, item in self.offered.items()} or {NO_INSTRUCTION: without}
        )

    def layouts(self, read: Callable[[Instruction], Layout]) -> dict[str, Layout]:
        return {name: read(item) for name, item in self.offered.items()}

    @property
    def in_tensor_memory(self) -> Expr:
        return self.each(lambda item: item.in_tensor_memory, False)

    @property
    def blocks(self) -> Expr:
        return self.each(lambda item: item.blocks, 1)

    @property
    def block_shape(self) -> tuple[Expr, Expr, Expr]:
        """One block's share of it."""
        rows, cols, depth = self.shape
        return select(self.swapped, rows, self.each(lambda item: item.m // item.blocks, 1)), cols, depth

    @property
    def register_words(self) -> Expr:
        return select(self.in_tensor_memory, 1, self.accumulator_words)

    def exists(self, target: Target, dtype: str) -> Rule:
        rule = super().exists(target, dtype)
        if self.field.domain == (NO_INSTRUCTION,):
            return rule
        return replace(
            rule,
            holds=TRUE if self.var is self.field else self.field.is_in(self.offered),
            detail=lambda value: f"{target.name} ({target.arch}) has no {value(self.field)} for {dtype}",
        )

    def issuers(self, warps: Expr) -> Expr:
        return select(self.in_tensor_memory, 1, select(self.is_a("wgmma"), warps // _WARPGROUP, warps))

    def columns(self, label: str, rows: Expr, cols: ExprLike) -> Part:
        """Of tensor memory, for a result of this shape. Two results that use half of the lanes share columns."""
        height, width, _ = self.block_shape
        sharing = self.each(lambda x: max(x.d.lanes * x.d.registers * x.blocks // (x.m * x.n), 1), 1)
        count = ceil_div(ceil_div(rows, height) * ceil_div(cols, width), sharing)
        each = self.each(lambda item: item.d.registers, 1)
        return Part(label, select(self.in_tensor_memory, count * each, 0), "{} x {} columns", (count, each))

    def warp_rules(self, warps: Expr, consumers: Expr, target: Target) -> Iterator[Rule]:
        if target.vendor == "nvidia":
            sentence = "wgmma is issued by whole warpgroups of four warps."
            yield divides("whole_warpgroups", "hardware", sentence, _WARPGROUP, consumers).when(
                self.is_a("wgmma")
            )
        if target.limits.tensor_memory_columns:
            sentence = "A warp reaches a quarter of tensor memory's lanes, so it takes four to read a result."
            rule = limit("tensor_memory_warps", "hardware", sentence, _WARPGROUP, warps, "warps")
            yield rule.when(self.in_tensor_memory)


class Tiling(ABC):
    first: Multiplier
    """The instruction of the only product, or of the first."""

    @abstractmethod
    def rules(self, warps: Expr, consumers: Expr) -> Iterator[Rule]:
        """`consumers` counts the warps that compute."""

    @property
    def tensor_memory(self) -> tuple[Part, ...]:
        return ()

    @property
    def register_words(self) -> Expr:
        """What the largest single instruction holds in one thread."""
        return self.first.register_words

    @property
    def derived(self) -> dict[str, Expr]:
        shape = dict(zip(("instruction_m", "instruction_n", "instruction_k"), self.first.shape, strict=True))
        return {"family": self.first.family, **shape, "instruction_blocks": self.first.blocks}


class ProductTiling(Tiling):
    def __init__(self, fields: Fields, op: Operation, target: Target, swaps: bool = False) -> None:
        if op.tiled is None:
            raise InputError(f"{op} has no matrix product to tile")
        self.target, self.dtype, self.sums, number = target, op.tiled.dtype, op.tiled.sums, fields.number
        depths = [row_bytes * 8 // bits(self.dtype) for row_bytes in (128, 64, 256, 32)]
        offered = instructions(target, self.dtype, op.tiled.acc_dtype, tensor_memory=True)
        if target.vendor == "nvidia" and self.dtype.startswith("mx"):  # it holds every MX value exactly
            offered |= instructions(target, "bf16", tensor_memory=True)
        elif target.vendor == "amd" and self.dtype == "tf32":
            offered = instructions(target, "f32")
        # Sides that only a swapped instruction divides are not searched, since those instructions are not.
        height = min((item.m // item.blocks for item in offered.values()), default=1)
        heights = [side for side in _SIDES if side % height == 0]
        self.tile_m = number("tile_m", 1, _LARGEST_TILE, heights, "Rows of the output that a block computes.")
        self.tile_n = number(
            "tile_n", 1, _LARGEST_TILE, _SIDES, "Columns of the output that a block computes."
        )
        self.tile_k = number("tile_k", 1, 4 * _LARGEST_TILE, depths, "Elements of K in one step.")
        offered = with_swapped(offered) if swaps else offered
        self.first = Multiplier.of(fields, "instruction", offered, "The multiply-add instruction.", "tile_n")
        rows, cols = _parts_of(fields, "tile_m", height), _parts_of(fields, "tile_n")
        self.warp_m = number("warp_tile_m", 1, _LARGEST_TILE, rows, f"Rows {_ISSUER}")
        self.warp_n = number("warp_tile_n", 1, _LARGEST_TILE, cols, f"Columns {_ISSUER}")

    def rules(self, warps: Expr, consumers: Expr) -> Iterator[Rule]:
        instruction = self.first
        # Without an instruction, a kernel can still multiply these types in the vector unit, or expand them first.
        if instruction.field.domain != (NO_INSTRUCTION,) or self.dtype not in (
            "f32",
            "tf32",
            "mxfp4",
            "mxfp8",
        ):
            yield instruction.exists(self.target, self.dtype)
        tile, warp_tile = (self.tile_m, self.tile_n, self.tile_k), (self.warp_m, self.warp_n)
        yield from tile_hierarchy(tile, warp_tile, instruction.block_shape, instruction.issuers(consumers))
        yield from instruction.warp_rules(warps, consumers, self.target)

    @property
    def tensor_memory(self) -> tuple[Part, ...]:
        scaled = self.first.each(lambda item: item.in_tensor_memory and item.dtype.startswith("mx"), False)
        scales = 4 * (ceil_div(self.tile_m, 128) + ceil_div(self.tile_n, 128))
        sums = self.first.columns("accumulators", self.tile_m, self.tile_n)
        return *[sums] * self.sums, Part("scales", select(scaled, scales, 0))


def _parts_of(fields: Fields, tile: str, unit: int = 1) -> tuple[int, ...]:
    """The warp tiles to try for the tiles that are tried, which a user's model may have chosen."""
    sides = [int(side) for side in fields.all[tile].search[:64]]
    shares = (side // count for side in sides for count in (1, 2, 4, 8) if side % (8 * count) == 0)
    return tuple(dict.fromkeys((*(side for side in (*_WARP_TILES, *shares) if side % unit == 0), *sides)))


class AttentionTiling(Tiling):
    dim_qk: int
    dim_v: Expr
    """The columns of the output that one block computes."""
    warp_kv: Expr
    warp_rows: Callable[[Expr], Expr]
    """The rows of scores and results that 32 threads hold in registers, given the warps that compute."""
    q_in_shared: Expr
    p_in_shared: Expr

    def __init__(self, fields: Fields, op: Attention, target: Target) -> None:
        self.op, self.target = op, target
        self.tile_q = fields.number("tile_q", 1, 4096, _TILES, "Queries in a block's tile.")
        self.tile_kv = fields.number(
            "tile_kv", 1, 4096, (128, 64, 32, 16), "Keys in one step of the main loop."
        )
        offered = instructions(target, op.dtype, tensor_memory=True)
        self.first = self.qk = Multiplier.of(
            fields, "qk_instruction", offered, "Multiplies queries by keys.", "tile_kv"
        )
        self.pv = Multiplier.of(fields, "pv_instruction", offered, "Multiplies probabilities by values.")

    def _exists(self) -> Rule:
        qk, pv = (each.exists(self.target, self.op.dtype) for each in (self.qk, self.pv))
        return either(qk.holds, pv, qk)

    def _same_rows(
        self, first: Callable[[Instruction], Layout], second: Callable[[Instruction], Layout]
    ) -> Rule:
        qk, pv = self.qk, self.pv
        return chaining.same_rows(qk.var, qk.layouts(first), pv.var, pv.layouts(second), "preference")


class _NvidiaAttention(AttentionTiling):
    def __init__(self, fields: Fields, op: Attention, target: Target) -> None:
        super().__init__(fields, op, target)
        unit = _DIM_UNIT_BITS // bits(op.dtype)
        self.dim_qk, dim_v = (-(-dim // unit) * unit for dim in (op.head_dim, op.head_dim_v))
        self.dim_v = self.pv.each(lambda item: dim_v if op.head_dim_v % item.n else op.head_dim_v, dim_v)
        self.warp_q = fields.number("warp_tile_q", 1, 4096, _parts_of(fields, "tile_q"), f"Queries {_ISSUER}")
        self.warp_kv = fields.number(
            "warp_tile_kv", 1, 4096, map(int, fields.all["tile_kv"].search), f"Keys {_ISSUER}"
        )
        places = ("registers", "shared", "tensor_memory")
        self.q = fields.one_of("q_operand", places, "Where the first product reads the queries from.")
        meaning = "Where PV reads the probabilities from. permuted: from registers, with the keys reordered."
        self.p = fields.one_of("p_operand", (*places, "permuted"), meaning)
        self.q_in_shared, self.p_in_shared = self.q == "shared", self.p == "shared"
        self.warp_rows = lambda consumers: select(
            self.qk.in_tensor_memory, 0, self.warp_q * 32 // self.qk.lanes
        )

    def rules(self, warps: Expr, consumers: Expr) -> Iterator[Rule]:
        qk, pv, issuers = self.qk, self.pv, self.qk.issuers(consumers)
        yield self._exists()
        tile, warp_tile = (self.tile_q, self.tile_kv, lift(self.dim_qk)), (self.warp_q, self.warp_kv)
        hierarchy = tile_hierarchy(tile, warp_tile, qk.block_shape, issuers)
        yield from (rule for rule in hierarchy if rule.id != "instruction_k_divides")
        pairs = zip(*(each.warp_rules(warps, consumers, self.target) for each in (qk, pv)), strict=True)
        yield from (
            either(first.holds, second, first) if first.needed is None else first for first, second in pairs
        )
        _, width, depth = pv.shape
        sentence = "The output's columns hold a whole number of the second product's instructions."
        yield divides("pv_n_divides", "hardware", sentence, width, self.dim_v)
        sentence = "A tile of keys holds a whole number of the second product's instructions."
        yield divides("pv_k_divides", "hardware", sentence, depth, self.tile_kv)
        for name, place, product in (("q", self.q, qk), ("p", self.p, pv)):
            yield Rule(
                f"{name}_operand_place",
                "hardware",
                "A left operand is in shared memory or registers; for tcgen05, shared or tensor memory.",
                (place == "shared") | ((place == "tensor_memory") == product.in_tensor_memory),
            )
        if self.target.limits.tensor_memory_columns:
            sentence = "All of a kernel's tcgen05 instructions are for one block, or all are for a pair."
            both = qk.in_tensor_memory & pv.in_tensor_memory
            yield Rule("block_pairs_throughout", "hardware", sentence, implies(both, qk.blocks == pv.blocks))
        yield from self._chaining(issuers)

    def _chaining(self, issuers: Expr) -> Iterator[Rule]:
        qk, pv = self.qk, self.pv
        same_rows = self._same_rows(lambda item: item.d, lambda item: item.d)
        yield same_rows.yielding()
        results, operands = qk.layouts(lambda item: item.d), pv.layouts(lambda item: item.a)
        held = {
            name: None if pv.offered[name].in_tensor_memory else layout for name, layout in operands.items()
        }
        as_they_are = chaining.feeds_operand(qk.var, results, pv.var, held, "hardware")
        yield either(self.p == "registers", as_they_are, same_rows.when(self.p == "permuted"))
        whole_rows = limit(
            "scores_in_registers",
            "preference",
            "Scores stay in registers only if each issuing warp or warpgroup has whole rows of them to itself.",
            issuers,
            self.tile_q // qk.block_shape[0],
            "issuers along the rows",
        )
        whole_rows = replace(whole_rows, holds=whole_rows.holds & (self.warp_kv == self.tile_kv))
        yield whole_rows.yielding()  # with few queries, splitting the keys is far quicker
        in_registers = self.p.is_in(("registers", "permuted"))
        yield replace(whole_rows, id="scores_cross_warps", kind="hardware").when(in_registers)

    @property
    def tensor_memory(self) -> tuple[Part, ...]:
        """The probabilities may replace the scores."""
        queries = ceil_div(self.tile_q, 128) * (self.dim_qk * bits(self.op.dtype) // 32)
        return (
            self.qk.columns("scores", self.tile_q, self.tile_kv),
            self.pv.columns("output", self.tile_q, self.dim_v),
            Part("Q", select(self.q == "tensor_memory", queries, 0)),
        )

    @property
    def register_words(self) -> Expr:
        """A left operand in registers is four more."""
        pairs = ((self.qk, self.q_in_shared), (self.pv, self.p_in_shared))
        return maximum(*(x.register_words + select(x.is_a("wgmma") & ~shared, 4, 0) for x, shared in pairs))


class _AmdAttention(AttentionTiling):
    def __init__(self, fields: Fields, op: Attention, target: Target) -> None:
        super().__init__(fields, op, target)
        self.dim_qk, self.warp_kv, widths = op.head_dim, self.tile_kv, [op.head_dim_v]
        while widths[-1] >= 128 and widths[-1] % 32 == 0:
            widths.append(widths[-1] // 2)
        meaning = "Columns of the output in one workgroup. Each such part computes the scores again."
        self.dim_v = fields.one_of("tile_v", widths, meaning)
        meaning = "Whether both products are computed transposed, which makes the scores the right operand."
        self.transposed = fields.number("transposed", 0, 1, (0, 1), meaning) == 1
        meaning = "Whether the scores reach the second product without going through LDS."
        self.p_in_shared = fields.number("scores_in_registers", 0, 1, (1, 0), meaning) == 0
        self.q_in_shared = fields.number("stage_q", 0, 1, (1, 0), "Whether Q is in LDS.") == 1
        self.warp_rows = lambda consumers: (
            ceil_div(self.tile_q, maximum(consumers, 1)) * 32 // target.warp_size
        )

    def rules(self, warps: Expr, consumers: Expr) -> Iterator[Rule]:
        (qk_m, qk_n, _), (pv_m, _, pv_k) = self.qk.shape, self.pv.shape
        rows = maximum(qk_m, pv_m)
        yield self._exists()
        yield divides(
            "tile_q_instructions",
            "hardware",
            "`tile_q` is a multiple of the instruction's rows.",
            rows,
            self.tile_q,
        )
        sentence = "Each wave's rows of the scores are a multiple of the instruction's rows."
        yield divides("warp_rows", "hardware", sentence, warps * rows, self.tile_q).when(~self.p_in_shared)
        sentence = "`tile_kv` is a multiple of the keys that each product's instruction takes."
        yield divides("tile_kv_instructions", "hardware", sentence, maximum(qk_n, pv_k), self.tile_kv)

        results: tuple[Callable[[Instruction], Layout], ...] = (lambda x: x.d.transposed(), lambda x: x.d)
        # A right operand is a left one transposed. Keys may be reordered, so each row need only keep its lanes.
        feeds = (self._same_rows(result, lambda item: with_runs_along_rows(item.a)) for result in results)
        sentence = (
            "Scores that stay in registers are already in the lanes that the second product reads them from."
        )
        rule = replace(either(self.transposed, *feeds), id="score_layout", kind="hardware", sentence=sentence)
        yield rule.when(~self.p_in_shared)
        yield either(self.transposed, *(self._same_rows(result, result) for result in results))


def attention_tiling(fields: Fields, op: Attention, target: Target) -> AttentionTiling:
    return (_NvidiaAttention if target.vendor == "nvidia" else _AmdAttention)(fields, op, target)


_TILINGS: dict[type[Operation], Callable[..., Tiling]] = {
    Operation: ProductTiling,
    Attention: attention_tiling,
}


def tiling_of(fields: Fields, op: Operation, target: Target) -> Tiling:
    return registered(_TILINGS, op, "hardware")(fields, op, target)
