"""The text of a program's body."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import assert_never

from tileproof.constraints.ctext import SUM, c_type, is_wide
from tileproof.constraints.expr import TRUE, Expr, lift
from tileproof.planner.ir import statements as s
from tileproof.planner.ir.memory import (
    MBARRIER_BYTES,
    Address,
    Fragment,
    MatrixDescriptor,
    Registers,
    Ring,
    SharedBuffer,
)
from tileproof.planner.ir.printer import ptx_math, ptx_memory, ptx_sync
from tileproof.planner.ir.printer.lines import indent, without_unused
from tileproof.planner.ir.printer.names import comment
from tileproof.planner.ir.printer.operands import Operands, word_type
from tileproof.planner.ir.printer.pins import Crossed, MissingPins
from tileproof.planner.ir.printer.values import assignment, formula
from tileproof.planner.ir.program import WARP, Program, all_statements


def call(function: str, *arguments: str) -> list[str]:
    return [f"{function}({', '.join(arguments)});"]


def _space(address: Address) -> str:
    return "shared" if isinstance(address.buffer, SharedBuffer) else "global"


def _awaited_twice(body: Sequence[s.AnyStatement], missing: MissingPins) -> bool:
    """Whether an array can get two results of wgmma with no loop between.

    With no branch between the two, ptxas 13.0 can reuse what was computed from the first for the second.
    """
    found: set[Registers] = set()

    def events(statements: Sequence[s.AnyStatement]) -> dict[Registers, str]:
        """For each array, an m for a wgmma into it and a w for a wait, as far as they matter."""
        seen: dict[Registers, str] = {}
        for item in statements:
            inner = events(item.effects.body or ())
            if isinstance(item, s.Wgmma):
                inner = {item.d.registers: "m"}
            elif isinstance(item, s.WgmmaWait):
                inner = dict.fromkeys((*item.registers, *missing.at(item)), "w")
            for array, more in inner.items():
                whole = seen.get(array, "") + more * (2 * item.unroll if isinstance(item, s.For) else 1)
                seen[array] = "".join(letter for letter, _ in groupby(whole))[:5]
        found.update(array for array, order in seen.items() if "mwmw" in order)
        return seen

    events(body)
    return bool(found)


class Body:
    def __init__(self, program: Program, operands: Operands) -> None:
        self.program, self.text = program, operands
        self.helpers, self.names = operands.helpers, operands.names
        self.cursors: dict[str, str] = {}
        """The declaration of each ring cursor that the text uses."""
        self._filling: dict[Ring, Expr] = {}
        self._missing_pins = MissingPins(program.body)
        self._parts_results = _awaited_twice(program.body, self._missing_pins)

    def lines(self, body: Sequence[s.AnyStatement]) -> list[str]:
        lines: list[str] = []
        for kind, adjacent in groupby(body, type):
            if kind is s.Role:
                lines += self._roles([role for role in adjacent if isinstance(role, s.Role)])
                continue
            if kind is s.Comment and lines:
                lines.append("")
            for statement in adjacent:
                if isinstance(statement, s.Computation):
                    lines += self._compute(statement)
                elif isinstance(statement, s.Synchronisation):
                    lines += self._synchronise(statement)
                else:
                    lines += self._structure(statement)
        return without_unused(lines)

    def _structure(self, statement: s.Structure) -> list[str]:
        match statement:
            case s.Comment():
                return comment(statement.text) or ["//"]
            case s.Let(var, value):
                code = self.text.code(value)
                self.text.define(var, value)
                self.text.wide[var.name] = code.wide
                return [f"const {c_type(code.wide)} {self.names('integer', var.name)} = {code.text};"]
            case s.Index(var, source):
                temporaries, text = formula(self.text, source)
                self.text.define(var, None)
                kind, name = c_type(is_wide(var.lo, var.hi)), self.names("integer", var.name)
                if temporaries:
                    return [f"{kind} {name};", "{", *indent([*temporaries, f"{name} = {text};"]), "}"]
                return [f"const {kind} {name} = {text};"]
            case s.For():
                return self._loop(statement)
            case s.If(condition, body):
                return [f"if ({self._condition(condition, body)}) {{", *indent(self.lines(body)), "}"]
            case s.Role():
                return list(self._roles([statement]))
            case s.Produce():
                return self._produce(statement)
            case s.Acquire(ring, slot):
                return self._take(ring, "read", slot)
        assert_never(statement)

    def _condition(self, condition: Expr, body: Sequence[s.AnyStatement]) -> str:
        """Only an election shows ptxas that a thread is alone. Else it issues each TMA load in a loop over lanes."""
        alone = any(condition is (self.text.thread == warp * WARP) for warp in range(self.text.warps))
        if alone and any(isinstance(item, s.TmaLoad) for item in all_statements(body)):
            return f"{self.text(condition)} && {ptx_sync.elect_first_lane(self.helpers)}()"
        return self.text(condition)

    def _loop(self, loop: s.For) -> list[str]:
        start, stop = self.text(loop.start), self.text.code(loop.stop).within(SUM)
        name = self.names("integer", loop.var.name)
        advance = f"++{name}" if loop.step is lift(1) else f"{name} += {self.text(loop.step)}"
        # The counter also holds the first value past the end.
        wide = is_wide(loop.start.lo, max(loop.start.hi, loop.stop.hi - 1 + loop.step.hi))
        self.text.define(loop.var, None)
        self.text.wide[loop.var.name] = wide
        return [
            "#pragma unroll" if loop.unroll else "#pragma unroll 1",
            f"for ({c_type(wide)} {name} = {start}; {name} < {stop}; {advance}) {{",
            *indent(self.lines(loop.body)),
            "}",
        ]

    def _roles(self, roles: Sequence[s.Role]) -> Iterator[str]:
        left = set(range(self.text.warps))
        for number, role in enumerate(roles):
            first, end = role.first_warp, role.first_warp + role.warps
            bounds = [self.text.warp >= first] if any(warp < first for warp in left) else []
            bounds += [self.text.warp < end] if any(warp >= end for warp in left) else []
            left -= set(range(first, end))
            test = " && ".join(map(self.text, bounds))
            last = number == len(roles) - 1
            opening = "{" if last and not test else f"if ({test or 'true'}) {{"
            warps = f"warp {first}" if role.warps == 1 else f"warps {first} to {end - 1}"
            yield f"{'} else ' if number else ''}{opening}  {' '.join(comment(f'{role.name}: {warps}'))}"
            if role.registers is not None:
                grows = role.registers >= self.program.entry_registers
                name = "grow_registers" if grows else "shrink_registers"
                yield f"  {ptx_sync.counted(self.helpers, name, role.registers)}"
            yield from indent(self.lines(role.body))
        yield "}"

    def _compute(self, statement: s.Computation) -> list[str]:
        text, helpers = self.text, self.helpers
        match statement:
            case s.Declare(registers):
                return [text.declaration(registers)]
            case s.Assign():
                temporaries, line = assignment(text, statement)
                return ["{", *indent([*temporaries, line]), "}"] if temporaries else [line]
            case s.Load():
                return self._load(statement)
            case s.Store():
                return self._store(statement)
            case s.Send(address, fragment, rank, barriers, index):
                function = ptx_memory.send(helpers, fragment.nbytes, text.words(fragment)[0])
                remote = text.address(address), text.barrier(barriers.name, index), text(rank)
                return call(function, *remote, text.fragment(fragment))
            case s.Atomic(operation, address, data):
                function = ptx_memory.atomic(
                    helpers, _space(address), operation, data.dtype, word_type(data.dtype)
                )
                return call(function, text.address(address), text.array(data))
            case s.AsyncCopy(target, source, nbytes, valid):
                sizes = [] if valid is lift(nbytes) else [text(valid)]
                function = ptx_memory.async_copy(helpers, nbytes, bool(sizes))
                return call(function, text.address(target), text.address(source), *sizes)
            case s.LoadMatrix(fragment, address, transpose):
                kind, count = text.words(fragment)
                function = ptx_memory.matrices(helpers, "ldmatrix", count, transpose, kind)
                return call(function, text.fragment(fragment), text.address(address))
            case s.StoreMatrix(address, fragment, transpose):
                kind, count = text.words(fragment)
                function = ptx_memory.matrices(helpers, "stmatrix", count, transpose, kind)
                return call(function, text.address(address), text.fragment(fragment))
            case s.Mma(instruction, d, a, b):
                function = ptx_math.mma(helpers, instruction, text.words(d), text.words(a), text.words(b))
                return call(function, *map(text.fragment, (d, a, b)))
            case s.Wgmma():
                return self._wgmma(statement)
            case s.TmaLoad():
                return self._tma_load(statement)
            case s.TmaPrefetch(box, coords):
                function = ptx_memory.tma_prefetch(helpers, len(coords))
                return call(function, self.names("map", box.name), *map(text, reversed(coords)))
            case s.TmaStore(box, coords, address):
                function = ptx_memory.tma_store(helpers, len(coords))
                place = self.names("map", box.name), text.address(address)
                return call(function, *place, *map(text, reversed(coords)))
        assert_never(statement)

    def _load(self, load: s.Load) -> list[str]:
        space, target = _space(load.source), load.target
        # A read-only load may be moved above the wait for the previous kernel, which may be its writer.
        if (
            space == "global"
            and not self.program.dependent_launch
            and load.source.buffer.name not in self.program.written
        ):
            space = "global.nc"
        guard = [] if load.guard is TRUE else [self.text(load.guard)]
        function = ptx_memory.load(
            self.helpers, space, target.nbytes, self.text.words(target)[0], bool(guard)
        )
        arguments = [self.text.address(load.source), *guard]
        if target.nbytes >= 4:
            return call(function, self.text.fragment(target), *arguments)
        width, field = self.text.field(target)
        return call(
            f"{ptx_math.set_field(self.helpers)}<{width}>", field, f"{function}({', '.join(arguments)})"
        )

    def _store(self, store: s.Store) -> list[str]:
        space, source = _space(store.target), store.source
        function = ptx_memory.store(self.helpers, space, source.nbytes, self.text.words(source)[0])
        if source.nbytes >= 4:
            data = self.text.fragment(source)
        else:
            width, field = self.text.field(source)
            data = f"{ptx_math.get_field(self.helpers)}<{width}>({field})"
        lines = call(function, self.text.address(store.target), data)
        return lines if store.guard is TRUE else [f"if ({self.text(store.guard)})", *indent(lines)]

    def _wgmma(self, wgmma: s.Wgmma) -> list[str]:
        text, a, b = self.text, wgmma.a, wgmma.b
        k_major = tuple(operand.k_major for operand in (a, b) if isinstance(operand, MatrixDescriptor))
        held = text.words(a) if isinstance(a, Fragment) else None
        function = ptx_math.wgmma(self.helpers, wgmma.instruction, text.words(wgmma.d), held, k_major)
        first = text.fragment(a) if isinstance(a, Fragment) else text.descriptor(a)
        return call(function, text.fragment(wgmma.d), first, text.descriptor(b), text(wgmma.accumulate))

    def _tma_load(self, load: s.TmaLoad) -> list[str]:
        if not isinstance(load.signal, Ring):
            barrier = self.text.barrier(load.signal.name, load.signal_index)
        else:
            barrier = self.text.barrier(f"{load.signal.name} full", self._filling[load.signal])
        function = ptx_memory.tma_load(self.helpers, len(load.coords), load.multicast is not None)
        numbers = [*reversed(load.coords), *([] if load.multicast is None else [load.multicast])]
        place = self.text.address(load.target), self.names("map", load.source.name), barrier
        return call(function, *place, *map(self.text, numbers))

    def _pins(self, statement: Crossed) -> list[str]:
        return [
            f"{ptx_math.pin(self.helpers, word_type(item.dtype))}({self.text.array(item)});"
            for item in (*statement.registers, *self._missing_pins.at(statement))
        ]

    def _synchronise(self, statement: s.Synchronisation) -> list[str]:
        text, helpers = self.text, self.helpers
        match statement:
            case s.AsyncWait(pending):
                return [ptx_sync.counted(helpers, "cp_async_wait", pending)]
            case s.TmaStoreWait(pending):
                return [ptx_sync.counted(helpers, "tma_store_wait", pending)]
            case s.WgmmaFence():
                branch = [f"{ptx_math.part_results(helpers)}();"] if self._parts_results else []
                return [*branch, *self._pins(statement), ptx_sync.plain(helpers, "wgmma_fence")]
            case s.WgmmaWait(pending):
                return [ptx_sync.counted(helpers, "wgmma_wait", pending), *self._pins(statement)]
            case s.Barrier(number, threads, wait):
                if number is lift(0) and threads is None and wait:
                    return ["__syncthreads();"]
                return call(
                    ptx_sync.named_barrier(helpers, wait), text(number), str(threads or text.warps * WARP)
                )
            case s.WarpBarrier():
                return ["__syncwarp();"]
            case s.ClusterBarrier():
                # Never relaxed: a remote arrival still under way when its block leaves is a launch failure.
                return [ptx_sync.plain(helpers, "cluster_sync")]
            case s.MBarrierArrive(barriers, index, expect_bytes, rank):
                return self._arrive(text.barrier(barriers.name, index), expect_bytes, rank)
            case s.MBarrierWait(barriers, index, parity):
                return call(ptx_sync.mbarrier_wait(helpers), text.barrier(barriers.name, index), text(parity))
            case s.Release(ring):
                return self._release(ring)
            case s.Skip(ring, count):
                skip, cursors = (
                    ptx_sync.skip_slots(helpers),
                    (self._cursor(ring, x) for x in ("read", "release")),
                )
                return [line for cursor in cursors for line in call(skip, cursor, text(count))]
            case s.AsyncCommit():
                return [ptx_sync.plain(helpers, "cp_async_commit")]
            case s.WgmmaCommit():
                return [ptx_sync.plain(helpers, "wgmma_commit")]
            case s.TmaStoreCommit():
                return [ptx_sync.plain(helpers, "tma_store_commit")]
            case s.ProxyFence():
                return [ptx_sync.plain(helpers, "fence_async_proxy")]
        assert_never(statement)

    def _arrive(self, barrier: str, expect_bytes: Expr, rank: Expr | None = None) -> list[str]:
        expects = expect_bytes is not lift(0)
        numbers = [*([expect_bytes] if expects else []), *([] if rank is None else [rank])]
        function = ptx_sync.mbarrier_arrive(self.helpers, expects, rank is not None)
        return call(function, barrier, *map(self.text, numbers))

    def _cursor(self, ring: Ring, side: str) -> str:
        name = self.names("cursor", f"{ring.name} {side}")
        phase = ring.producer_phase if side == "write" else ring.consumer_phase
        self.cursors[name] = f"{ptx_sync.cursor_type(self.helpers)}<{ring.stages}> {name} = {{0, {phase}}};"
        return name

    def _take(self, ring: Ring, side: str, slot: Expr) -> list[str]:
        """Binds `slot` to the next one of this side, once the other side is done with it."""
        cursor = self._cursor(ring, side)
        self.text.define(slot, None)
        barrier = self.text.barrier(f"{ring.name} {'empty' if side == 'write' else 'full'}", slot)
        return [
            f"const int {self.names('integer', slot.name)} = {cursor}.slot;",
            *call(ptx_sync.mbarrier_wait(self.helpers), barrier, f"{cursor}.phase"),
            f"{cursor}.advance();",
        ]

    def _produce(self, produce: s.Produce) -> list[str]:
        ring, outer = produce.ring, self._filling
        self._filling = {**outer, ring: produce.slot}
        lines = self._take(ring, "write", produce.slot) + self.lines(produce.body)
        self._filling = outer
        lines += self._arrive(self.text.barrier(f"{ring.name} full", produce.slot), produce.expect_bytes)
        return ["{", *indent(without_unused(lines)), "}"]

    def _release(self, ring: Ring) -> list[str]:
        cursor, lane = self._cursor(ring, "release"), self.text.thread % WARP
        barrier = f"{self.names('barriers', f'{ring.name} empty')} + {cursor}.slot * {MBARRIER_BYTES}"
        blocks = self.program.cluster if ring.cluster_wide else 1
        lanes, lines = self.program.threads % WARP or WARP, ["__syncwarp();"]
        for first in range(0, blocks, lanes):  # a lane for each block, of as many as the shortest warp has
            signals = lane < min(lanes, blocks - first) if blocks > 1 else lane == 0
            (arrive,) = self._arrive(barrier, lift(0), lane + first if blocks > 1 else None)
            lines.append(f"if ({self.text(signals)}) {arrive}")
        return [*lines, f"{cursor}.advance();"]
