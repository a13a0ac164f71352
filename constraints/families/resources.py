"""Resources: shared memory, registers and threads, with their real allocation units."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from tileproof.constraints.expr import (
    Expr,
    ExprLike,
    ceil_div,
    lift,
    maximum,
    minimum,
    round_up,
    select,
    total,
)
from tileproof.constraints.formulation import Region
from tileproof.constraints.rule import Part, Rule, limit

_COLUMN_UNIT = 32


class Machine(Protocol):
    """The limits that these rules read. A target's `limits` is one."""

    @property
    def shared_per_block(self) -> int: ...
    @property
    def shared_per_sm(self) -> int: ...
    @property
    def shared_reserved(self) -> int: ...
    @property
    def shared_unit(self) -> int: ...
    @property
    def threads_per_block(self) -> int: ...
    @property
    def threads_per_sm(self) -> int: ...
    @property
    def blocks_per_sm(self) -> int: ...
    @property
    def registers_per_sm(self) -> int: ...
    @property
    def register_partitions(self) -> int: ...
    @property
    def register_unit(self) -> int: ...
    @property
    def registers_per_thread(self) -> int: ...


@dataclass(frozen=True, eq=False)
class SharedMap:
    """Shared buffers laid end to end. Each method returns the map with one more."""

    regions: tuple[Region, ...] = ()
    parts: tuple[Part, ...] = ()
    gaps: tuple[Expr, ...] = ()
    end: Expr = lift(0)  # noqa: RUF009

    def then(
        self,
        name: str,
        part: Part,
        align: ExprLike = 16,
        over_start: ExprLike = False,
        padding: Part | None = None,
    ) -> "SharedMap":
        """Appends a buffer, or where `over_start` holds lays it over the earlier ones, whose lives have ended."""
        extra = () if padding is None else (padding,)
        size = total(item.amount for item in (part, *extra))
        start = select((size > 0) & ~lift(over_start), round_up(self.end, align), self.end)
        added = select(over_start, maximum(size - self.end, 0), size)
        shown = Part(part.label, select(over_start, added, part.amount), part.formula, part.terms)
        region = Region(name, select(over_start, 0, start), size)
        gaps = (*self.gaps, start - self.end)
        return SharedMap((*self.regions, region), (*self.parts, shown, *extra), gaps, start + added)

    def rule(self, machine: Machine) -> Rule:
        return shared_memory(machine, self.end, (*self.parts, Part("alignment gaps", total(self.gaps))))


def shared_memory(machine: Machine, needed: ExprLike, parts: Sequence[Part] = ()) -> Rule:
    sentence = "A block's shared buffers fit in the shared memory that one block may have."
    return limit(
        "shared_memory", "hardware", sentence, needed, machine.shared_per_block, "bytes", tuple(parts)
    )


def tensor_memory(columns: int, parts: Sequence[Part]) -> Rule:
    used = total(part.amount for part in parts)
    needed = round_up(used, _COLUMN_UNIT)
    sentence = (
        f"A block's buffers fit in the SM's tensor memory, which is given out in {_COLUMN_UNIT} columns."
    )
    rounding = Part("rounding", needed - used)
    return limit("tensor_memory", "hardware", sentence, needed, columns, "columns", (*parts, rounding))


def block_threads(machine: Machine, threads: ExprLike) -> Rule:
    sentence = "A block has no more threads than the GPU launches."
    return limit("block_threads", "hardware", sentence, threads, machine.threads_per_block, "threads")


def warp_registers(machine: Machine, warp_size: int, registers: ExprLike) -> Expr:
    """What the register file sets aside for one warp."""
    return round_up(lift(registers) * warp_size, machine.register_unit)


def block_registers(machine: Machine, warp_size: int, warps: ExprLike, registers: ExprLike) -> Expr:
    """Warps are dealt out to the partitions, so the fullest partition decides."""
    return round_up(warps, machine.register_partitions) * warp_registers(machine, warp_size, registers)


def register_budget(machine: Machine, warp_size: int, warps: ExprLike) -> Expr:
    """The most that each thread can have, for the block to launch."""
    units = machine.registers_per_sm // machine.register_partitions // machine.register_unit
    per_warp = maximum(units // ceil_div(warps, machine.register_partitions), 1) * machine.register_unit
    return minimum(per_warp // warp_size, machine.registers_per_thread)


def register_rules(
    machine: Machine, warp_size: int, warps: ExprLike, registers: ExprLike
) -> tuple[Rule, ...]:
    needed = block_registers(machine, warp_size, warps, registers)
    terms = (round_up(warps, machine.register_partitions), warp_registers(machine, warp_size, registers))
    return (
        limit(
            "thread_registers",
            "hardware",
            "A thread has no more registers than the GPU allows per thread.",
            registers,
            machine.registers_per_thread,
            "registers",
        ),
        limit(
            "register_file",
            "hardware",
            "A block's warps fit in the SM's register file, after the hardware's rounding of each warp.",
            needed,
            machine.registers_per_sm,
            "registers",
            (Part("warps", needed, "{} warp slots x {} registers", terms),),
        ),
    )


def role_register_rules(
    machine: Machine, warp_size: int, registers: Expr, roles: Sequence[tuple[str, Expr, Expr]]
) -> tuple[Rule, ...]:
    """The rules of setmaxnreg. Each role is (name, warps, budget); `registers` is the count at launch."""
    parts = tuple(
        Part(name, warps * warp_size * budget, "{} threads x {} registers", (warps * warp_size, budget))
        for name, warps, budget in roles
    )
    needed = total(part.amount for part in parts)
    at_launch = total(warps for _, warps, _ in roles) * warp_registers(machine, warp_size, registers)
    legal = lift(True)
    for _, warps, budget in roles:
        legal &= (budget >= 24) & (budget <= 256) & (budget % 8 == 0) & (warps % 4 == 0)
    return (
        Rule(
            "role_register_steps",
            "hardware",
            "setmaxnreg moves whole warpgroups to a budget from 24 to 256 that is a multiple of 8.",
            legal,
        ),
        limit(
            "role_registers",
            "hardware",
            "The warps' setmaxnreg counts fit in the SM's register file. Otherwise the kernel hangs.",
            needed,
            machine.registers_per_sm,
            "registers",
            parts,
        ).implied("role_register_pool", "register_file"),
        limit(
            "role_register_pool",
            "hardware",
            "After setmaxnreg, the warps hold no more registers in all than at launch. More would hang.",
            needed,
            at_launch,
            "registers",
            parts,
        ),
    )


def no_spills(needed: ExprLike, budget: ExprLike, parts: Sequence[Part] = ()) -> Rule:
    sentence = "A thread's live values fit in its registers, so that none spills to local memory."
    return limit("no_spills", "preference", sentence, needed, budget, "registers", tuple(parts))


def occupancy(
    machine: Machine, warp_size: int, warps: ExprLike, registers: ExprLike, shared: ExprLike
) -> Expr:
    """How many blocks one SM holds at once."""
    count = maximum(warps, 1)
    per_partition = machine.registers_per_sm // machine.register_partitions
    warp_slots = per_partition // maximum(warp_registers(machine, warp_size, registers), 1)
    allocated = round_up(maximum(shared, 0) + machine.shared_reserved, machine.shared_unit)
    return minimum(
        machine.blocks_per_sm,
        machine.threads_per_sm // warp_size // count,
        warp_slots * machine.register_partitions // count,
        machine.shared_per_sm // maximum(allocated, 1),
    )
