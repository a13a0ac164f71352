"""What every AMD model shares: LDS tiles, waves, registers, and assembling the model."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from tileproof.constraints.expr import Expr, ExprLike, lift, maximum, minimum, select, total
from tileproof.constraints.families import banks, binding, resources
from tileproof.constraints.formulation import Cost, Formulation
from tileproof.constraints.rule import Part, Rule
from tileproof.planner.backends.iree.dialect import is_offered
from tileproof.planner.backends.plain import PlainTile, plain_loop
from tileproof.planner.operations import Operation
from tileproof.planner.tile.cost import Work, predict
from tileproof.planner.tile.fields import NO_INSTRUCTION, Fields, InstructionChoice
from tileproof.targets.instruction import Instruction
from tileproof.targets.target import Target

ROW_PADDING = 8
_VECTOR_REGISTERS = 256


def iree_padding(tiles: Sequence[PlainTile], target: Target) -> Expr:
    """IREE pads every row, or none if the padded buffers would not fit."""
    padded = total(tile.rows * tile.copies * (tile.row_bytes + ROW_PADDING) for tile in tiles)
    return select(padded <= target.limits.shared_per_block, ROW_PADDING, 0)


def instruction_field(
    fields: Fields, name: str, available: Mapping[str, Instruction], meaning: str
) -> InstructionChoice:
    names = tuple(available) or (NO_INSTRUCTION,)
    tried = tuple(name for name, item in available.items() if is_offered(item))
    return InstructionChoice(fields.one_of(name, names, meaning, tried or names), available)


def operand_copies(instruction: InstructionChoice) -> int:
    """How many lanes hold each element of an operand: two on RDNA 3, and one elsewhere."""
    offered = instruction.offered.values()
    return max((item.a.registers * item.lanes // (item.m * item.k) for item in offered), default=1)


class Workgroup:
    """The fields, rules and resources that do not depend on the operation."""

    def __init__(self, fields: Fields, target: Target, warps: Iterable[int]) -> None:
        self.fields, self.target = fields, target
        self.warps = fields.number("warps", 1, 1024, warps, "Waves in a workgroup.")
        self.threads = self.warps * target.warp_size
        self.stages = fields.number("stages", 1, 64, (2, 1), "Steps that are prefetched into registers.")
        meaning = "Bytes of an LDS row that are permuted together, or 0."
        self.swizzle = fields.one_of("swizzle", (0, 32, 64, 128, 256), meaning, (0,), False)
        meaning = "The signed width of an element's offset from its tensor's base."
        self.index_bits = fields.one_of("index_bits", (32, 64), meaning, shapes_kernel=False)
        # LLVM may use every register that still lets the workgroup launch, so that is the only sure bound.
        self.registers = resources.register_budget(target.limits, target.warp_size, self.warps)

    def resident(self, live: ExprLike, shared: Expr) -> Expr:
        """Workgroups on one compute unit. It is an estimate, like the registers that it rests on."""
        held = minimum(live, self.registers)
        return resources.occupancy(self.target.limits, self.target.warp_size, self.warps, held, shared)

    def _usable(self, live: Sequence[Part]) -> Expr:
        """IREE's kernels keep only accumulators, the first of `live`, in the accumulation registers."""
        return minimum(self.registers, _VECTOR_REGISTERS + live[0].amount)

    def loop(
        self, grid: Expr, steps: Expr, loaded: Expr, stored: Expr, live: Sequence[Part], shared: Expr
    ) -> Work:
        needed = total(part.amount for part in live)
        resident, spilled = self.resident(needed, shared), maximum(needed - self._usable(live), 0)
        launch = {"blocks": grid, "resident": resident, "warps": self.warps, "stages": self.stages}
        return plain_loop(self.target, **launch, steps=steps, loaded=loaded, stored=stored) + Work(
            spilled_registers=spilled
        )

    def no_bank_conflicts(self, tile: PlainTile, padding: Expr, instruction: InstructionChoice) -> Rule:
        """IREE offers no swizzle, so only the worst case is the schedule's fault: every row in one bank."""
        worst = (tile.row_bytes + padding) % (self.target.limits.banks * banks.BANK_BYTES) == 0
        return tile.no_bank_conflicts(padding, self.swizzle, instruction, self.target).when(worst)

    def _rules(self, shared: resources.SharedMap, grid: Expr, largest_tensor: Expr) -> Iterator[Rule]:
        limits = self.target.limits
        yield shared.rule(limits)
        yield resources.block_threads(limits, self.threads)
        yield binding.grid_rules(limits.grid, (grid, 1, 1))[0]
        yield binding.index_width(self.index_bits, largest_tensor - 1)
        sentence = "IREE is not asked to swizzle LDS."
        yield Rule("iree_swizzle", "lowering", sentence, self.swizzle == 0, definition=True)

    def model(
        self,
        op: Operation,
        *,
        rules: Iterable[Rule],
        shared: resources.SharedMap,
        live: Sequence[Part],
        grid: Expr,
        largest_tensor: Expr,
        workspace_bytes: ExprLike,
        derived: Mapping[str, Expr],
        work: Callable[[], Work],
        pruning: Iterable[Rule],
    ) -> Formulation:
        needed = total(part.amount for part in live)
        spills = resources.no_spills(needed, self._usable(live), live)
        return Formulation(
            sizes=op.sizes,
            fields=self.fields.all,
            resources={
                "shared_bytes": shared.end,
                "registers": self.registers,
                "threads": self.threads,
                "grid_x": grid,
                "grid_y": lift(1),
                "grid_z": lift(1),
                "blocks_per_sm": self.resident(needed, shared.end),
                "workspace_bytes": lift(workspace_bytes),
            },
            rules=(*self._rules(shared, grid, largest_tensor), *rules, spills),
            build_cost=lambda: Cost(predict(work(), self.target)),
            regions=shared.regions,
            derived={**derived, "live_registers": needed},
            pruning=tuple(pruning),
        )
