"""A kernel that someone else writes, of which only the shared tiles and the launch are known."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from tileproof.constraints.errors import InputError
from tileproof.constraints.expr import Expr, ExprLike, ceil_div, lift, maximum, select
from tileproof.constraints.families import banks
from tileproof.constraints.families.resources import SharedMap
from tileproof.constraints.formulation import Formulation
from tileproof.constraints.layout import Layout
from tileproof.constraints.rule import Part, Rule
from tileproof.planner.operations import Attention, Operation
from tileproof.planner.operations.restated import Restated
from tileproof.planner.tile.cost import Work
from tileproof.planner.tile.fields import InstructionChoice
from tileproof.planner.tile.tiles import BANK_LINE_BYTES, CHUNK_BYTES, LDMATRIX_ROWS
from tileproof.targets.target import Target


@dataclass(frozen=True, eq=False)
class PlainTile:
    """Rows in shared memory. `length` counts the elements of one row."""

    name: str
    label: str
    rows: Expr
    length: Expr
    bits: int
    copies: ExprLike = 1

    @property
    def row_bytes(self) -> Expr:
        return ceil_div(self.length * self.bits, 8)

    @property
    def nbytes(self) -> Expr:
        return self.rows * self.copies * self.row_bytes

    def part(self) -> Part:
        size = f"{self.bits // 8} B" if self.bits >= 8 else f"{self.bits} bits"
        if lift(self.copies).hi <= 1:
            return Part(self.label, self.nbytes, f"{{}} x {{}} x {size}", (self.rows, self.length))
        terms = (lift(self.copies), self.rows, self.length)
        return Part(self.label, self.nbytes, f"{{}} stages x {{}} x {{}} x {size}", terms)

    def bank_ways(self, padding: Expr, swizzle: Expr, instruction: InstructionChoice, target: Target) -> Expr:
        """The degree of the conflict where a warp reads it as an operand. A swizzle is taken to remove any."""
        reads: dict[tuple[Layout, int], list[str]] = {}
        for name, item in instruction.offered.items():
            if item.family == "mma":
                reads.setdefault((LDMATRIX_ROWS, CHUNK_BYTES), []).append(name)
            elif target.vendor == "amd":  # each lane reads its own run of K
                run = item.a.register[0].extent if item.a.register and item.a.register[0].col == 1 else 1
                nbytes = min(max(run * self.bits // 8, 1), CHUNK_BYTES)
                reads.setdefault((Layout(item.a.lane, ()), nbytes), []).append(name)
        pitch, count = self.row_bytes + padding, target.limits.banks
        ways = [
            (instruction.var.is_in(names), banks.ways_by_pitch(pitch, self.bits, *read, count))
            for read, names in reads.items()
        ]
        return select(swizzle > 0, 1, banks.by_case(ways, 1))

    def no_bank_conflicts(
        self, padding: Expr, swizzle: Expr, instruction: InstructionChoice, target: Target
    ) -> Rule:
        """On AMD two ways are let pass, since the order in which its lanes are served may remove them."""
        ways, pitch = self.bank_ways(padding, swizzle, instruction, target), self.row_bytes + padding
        most = 2 if target.vendor == "amd" else 1
        return banks.no_bank_conflicts(
            self.name,
            self.label,
            ways,
            lambda value: f"its rows are {value(pitch):,} bytes apart, with no swizzle",
            most,
        )


def lay_out(tiles: Iterable[PlainTile], padding: Expr, align: int) -> SharedMap:
    shared = SharedMap()
    for tile in tiles:
        rows = tile.rows * tile.copies
        gaps = Part(f"{tile.label} padding", rows * padding, "{} rows x {} B", (rows, padding))
        shared = shared.then(tile.name, tile.part(), align, padding=gaps)
    return shared


def plain_loop(
    target: Target,
    *,
    blocks: Expr,
    resident: Expr,
    warps: Expr,
    stages: Expr,
    steps: Expr,
    loaded: Expr,
    stored: Expr,
) -> Work:
    """Each block copies `loaded` bytes to shared memory on each step, and stores `stored` at its end."""
    per_sm = ceil_div(blocks, target.sm_count)
    return Work(
        warps=warps,
        stages=stages,
        streams=lift(1),
        shared_bytes=loaded,
        l2_bytes=loaded,
        rows=loaded // BANK_LINE_BYTES,
        copies=loaded // CHUNK_BYTES,
        steps=steps,
        stored_bytes=stored,
        stored_rows=stored // BANK_LINE_BYTES,
        tiles=blocks,
        tiles_per_sm=per_sm,
        rounds=ceil_div(per_sm, maximum(resident, 1)),
    )


def with_sizes_of(op: Operation, model: Formulation) -> Formulation:
    for name in op.sizes.keys() & {*model.fields, *model.derived, *model.resources}:
        raise InputError(f"{name} has a meaning in every schedule, so it cannot name a size")
    return replace(model, sizes=op.sizes)


def formula_model(op: Operation, restated: Restated, model_of: Callable[[Any], Formulation]) -> Formulation:
    """The model of the product that a formula is. If it is none, that is the only rule."""
    model = with_sizes_of(op, model_of(restated.product))
    rule = Rule(
        "plain_product",
        "lowering",
        "The formula is a plain matmul that this lowering supports. Only cuda supports every formula.",
        lift(not restated.obstacle),
        detail=lambda _: restated.obstacle,
        definition=True,
    )
    if restated.obstacle:
        return replace(model, rules=(rule,), guarantees=(), pruning=())
    return replace(model, rules=(*model.rules, rule))


def plain_attention(op: Attention) -> Rule:
    return Rule(
        "attention_options",
        "lowering",
        "Only the cuda lowering has `window`, `softcap`, `sinks`, `lse`, `varlen` and `page_size`.",
        lift(not op.options),
        detail=lambda _: f"this one has {' and '.join(op.options)}",
        definition=True,
    )
