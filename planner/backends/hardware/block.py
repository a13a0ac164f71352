"""What the hardware asks of any block: its warps, registers, shared memory and accesses."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from tileproof.constraints.expr import (
    FALSE,
    Expr,
    ExprLike,
    all_of,
    any_of,
    implies,
    lift,
    maximum,
    minimum,
    select,
    total,
)
from tileproof.constraints.families import binding, resources
from tileproof.constraints.formulation import Cost, Formulation
from tileproof.constraints.rule import Part, Rule
from tileproof.planner.backends.hardware.tiling import Multiplier, Tiling
from tileproof.planner.backends.plain import PlainTile, lay_out, plain_loop
from tileproof.planner.operations import Operation
from tileproof.planner.tile.cost import Work, predict
from tileproof.planner.tile.fields import Fields, needs_feature
from tileproof.planner.tile.roles import role_fields
from tileproof.targets.target import Target

_BARRIER_BYTES = 8
_LEAST_STAGING = 128  # bytes: one 8 x 8 matrix of 16-bit results
_ADDRESS_REGISTERS = 16


class Block:
    """It declares its fields when it is made."""

    def __init__(
        self, fields: Fields, target: Target, tiling: Tiling, stages_meaning: str, producers: bool = True
    ) -> None:
        self.fields, self.target, self.tiling = fields, target, tiling
        self.on_nvidia = target.vendor == "nvidia"
        self.paths = ("tma", "async", "sync") if self.on_nvidia else ("sync", "async", "tma")
        most = target.limits.registers_per_thread
        if self.on_nvidia:
            # The sides that are searched for an fma kernel's block are powers of two.
            warps = (8, 4, 16, 2) if "fma" in tiling.first.offered else (8, 4, 12, 16, 2, 1)
            self.roles = role_fields(fields, warps, (0, 4), (most, 168, 128, 64), (0,), (0,))
            if (
                not producers
            ):  # a schedule that has some is then unknown, and a partial one is completed with none
                none = fields.one_of("producer_warps", (0,), fields.all["producer_warps"].meaning)
                self.roles = replace(self.roles, producer_warps=none)
            self.warps, self.registers = self.roles.warps, self.roles.registers
            self.consumers, self._budget = self.roles.consumer_warps, self.roles.consumer_budget
        else:
            self.warps = self.consumers = fields.number(
                "warps", 1, 1024, (4, 8, 2, 1), "Waves in a workgroup."
            )
            meaning, tried = "Registers per lane, at most.", (most, most // 2, most // 4)
            self.registers = self._budget = fields.number("registers", 1, 1024, tried, meaning, False)
        self.threads = self.warps * target.warp_size
        self.stages = fields.number("stages", 1, 256, (2, 3, 4, 6, 1), stages_meaning)
        widths = (128, 64, 32, 0) if self.on_nvidia else (128, 256, 64, 32, 0)
        meaning = "Bytes of a shared row that are permuted together, or 0."
        self.swizzle = fields.one_of("swizzle", widths, meaning, (128,), False)
        self.padding = fields.number("padding", 0, 1024, (0,), "Bytes after each shared row.", False)
        meaning = "How results leave: from registers, or through shared memory by plain stores or by TMA."
        self.store = fields.one_of("store", ("direct", "staged", "tma"), meaning, ("direct",), False)
        meaning = "1 if results are staged in the bytes that held the operands."
        self._reuses = fields.number("reuse_shared", 0, 1, (0,), meaning, False) == 1
        meaning = "The signed width of an element's offset from its tensor's base."
        self.index_bits = fields.one_of("index_bits", (32, 64), meaning, shapes_kernel=False)

    def widths(self, name: str, bits: int, meaning: str) -> Expr:
        tried = [size // bits for size in (128, 64, 32, 16, 8) if size >= bits]
        return self.fields.number(name, 1, 256, tried, meaning, False)

    def shared_map(
        self, tiles: Iterable[PlainTile], barriers: Expr, result_bytes: Expr
    ) -> resources.SharedMap:
        shared = lay_out(tiles, self.padding, 1)
        staged = select((self.store == "direct") | self._reuses, 0, minimum(result_bytes, _LEAST_STAGING))
        shared = shared.then("staging", Part("output staging, the least", staged), 1)
        part = Part("barriers", barriers * _BARRIER_BYTES, f"{{}} x {_BARRIER_BYTES} B", (barriers,))
        return shared.then("barriers", part, 1)

    def no_bank_conflicts(self, tile: PlainTile, instruction: Multiplier) -> Rule:
        return tile.no_bank_conflicts(self.padding, self.swizzle, instruction, self.target)

    def padding_alignment(self, instruction: Multiplier, *copies: tuple[Expr, Expr]) -> Rule:
        """Each of `copies` is a path into shared memory, and the bytes that a thread moves by it."""
        whole = instruction.family.is_in(("wgmma", "tcgen05")) | any_of(
            *(path == "tma" for path, _ in copies)
        )
        kept = (implies(path == "async", self.padding % maximum(size, 1) == 0) for path, size in copies)
        return Rule(
            "padding_alignment",
            "hardware",
            "Padding keeps shared rows aligned: to 16 bytes for TMA, wgmma and tcgen05, and to a copy for cp.async.",
            all_of(implies(whole, self.padding % 16 == 0), *(kept if self.on_nvidia else ())),
        )

    def _rules(self, loads: Sequence[Expr]) -> Iterator[Rule]:
        target, limits = self.target, self.target.limits
        if self.on_nvidia:
            rules = self.roles.rules(target, self.tiling.register_words)
            yield from (rule for rule in rules if rule.kind == "hardware")
            yield needs_feature(target, "cp_async", "cp.async", any_of(*(path == "async" for path in loads)))
        else:
            yield resources.block_threads(limits, self.threads)
            yield from resources.register_rules(limits, target.warp_size, self.warps, self.registers)
        yield needs_feature(target, "tma", "TMA", any_of(*(path == "tma" for path in (*loads, self.store))))
        if limits.tensor_memory_columns:
            yield resources.tensor_memory(limits.tensor_memory_columns, self.tiling.tensor_memory)

    def clocks(self, instruction: Multiplier, multiply_adds: Expr) -> Expr:
        rates = self.target.rates.macs_per_sm_clock
        rate = instruction.each(
            lambda x: max((x.macs_per_sm_clock or rates[x.dtype]) // x.rate_divisor, 1), 64
        )
        return multiply_adds // rate

    def loop(self, blocks: Expr, steps: Expr, loaded: Expr, stored: Expr, math_clocks: Expr) -> Work:
        """Only to rank schedules by: a kernel of the user's own may be far faster or slower."""
        launch = {"blocks": blocks, "resident": lift(1), "warps": self.consumers, "stages": self.stages}
        asynchronous = self.tiling.first.family.is_in(("wgmma", "tcgen05"))
        loop = plain_loop(self.target, **launch, steps=steps, loaded=loaded, stored=stored)
        return loop + Work(math_clocks=math_clocks, is_wgmma=asynchronous)

    def model(
        self,
        op: Operation,
        *,
        rules: Iterable[Rule],
        shared: resources.SharedMap,
        buffers: str,
        loads: Sequence[Expr],
        live: Sequence[Part],
        grid: Sequence[Expr],
        workspace_elements: ExprLike = 0,
        workspace_bytes: ExprLike = 0,
        derived: Mapping[str, Expr],
        work: Callable[[], Work],
        threads: Expr | None = None,
        guarantees: Iterable[Rule] = (),
    ) -> Formulation:
        limits, live = self.target.limits, (*live, Part("addresses", lift(_ADDRESS_REGISTERS)))
        needed = total(part.amount for part in live)
        spills = Work(spilled_registers=maximum(needed - self._budget, 0))
        largest = maximum(
            lift(workspace_elements) - 1, *(tensor.last_offset for tensor in op.largest_tensors.values())
        )
        every = (
            shared.rule(limits),
            *self._rules(loads),
            *rules,
            *binding.grid_rules(limits.grid, grid),
            binding.index_width(self.index_bits, largest),
            resources.no_spills(needed, self._budget, live),
        )
        if not self.on_nvidia and self.target.warp_size == 32:
            sentence = "Of AMD's GPUs, the rules describe copies straight into LDS on CDNA only."
            direct = any_of(*(path == "async" for path in loads))
            guarantees = (*guarantees, Rule("loads_through_registers", "hardware", sentence, ~direct))
        note = (
            f"shared memory is taken to hold only {buffers}, two barriers a stage under TMA, and "
            f"{_LEAST_STAGING} bytes where results are staged; declare other buffers in a tp.Model"
        )
        return Formulation(
            sizes=op.sizes,
            fields=self.fields.all,
            resources={
                "shared_bytes": shared.end,
                "registers": self.registers,
                "threads": self.threads if threads is None else threads,
                **dict(zip(("grid_x", "grid_y", "grid_z"), grid, strict=True)),
                "blocks_per_sm": resources.occupancy(
                    limits, self.target.warp_size, self.warps, self.registers, shared.end
                ),
                "workspace_bytes": lift(workspace_bytes),
            },
            rules=every,
            build_cost=lambda: Cost(predict(work() + spills, self.target)),
            regions=shared.regions,
            derived={**self.tiling.derived, **derived, "live_registers": needed},
            guarantees=tuple(rule for rule in guarantees if ~rule.holds is not FALSE),
            notes=(note,),
            open_ended=True,
        )
