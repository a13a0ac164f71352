"""Words a fault of one real run as a finding."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tileproof.constraints.evaluate import evaluate
from tileproof.planner.analysis.verifier.concurrency.agents import Op
from tileproof.planner.analysis.verifier.concurrency.core import Fault
from tileproof.planner.analysis.verifier.concurrency.events import Record
from tileproof.planner.analysis.verifier.concurrency.footprints import THREAD, lowest_bit
from tileproof.planner.analysis.verifier.concurrency.machine import Machine
from tileproof.planner.analysis.verifier.concurrency.script import counter
from tileproof.planner.analysis.verifier.report import Actor, Finding
from tileproof.planner.analysis.verifier.sites import CLUSTER
from tileproof.planner.analysis.verifier.terms import Values, fix
from tileproof.planner.ir.memory import SharedBuffer
from tileproof.planner.ir.program import WARP
from tileproof.targets.dtypes import bits

OBLIGATIONS = {
    **dict.fromkeys(
        ("race", "proxy", "overlap", "busy_register", "unfenced_register", "unfinished", "early_exit"),
        "races",
    ),
    "reshaped_register": "races",
    **dict.fromkeys(
        ("crowd", "overtaking", "operand", "surplus", "bytes", "bytes_before_arrival"), "barriers"
    ),
    **dict.fromkeys(("early_wait", "early_signal", "missed_phase", "hasty_trade", "wrong_way"), "barriers"),
    "unwritten": "initialisation",
    "stuck": "deadlock",
}

_WAITS = {
    ("copy", True): "commit the copy and wait for its group",
    ("tma", True): "wait on the barrier that the TMA load signals",
    ("send", True): "have the receiving block wait on the mbarrier that the send signals",
    ("tma", False): "commit the TMA store and wait for its group",
    ("wgmma", False): "commit the wgmma and wait for its group",
}
_PHASE_FAULTS = {
    "early_wait": ("waits on", "a wait on {} may pass on an older phase of the same parity"),
    "early_signal": ("signals", "a signal to {} may come before its previous phase ends, and count in that"),
    "missed_phase": ("ends a phase of", "{} may end another phase before a waiting thread has seen the last"),
}
_MOST_WAITERS_SHOWN = 6


class Wording:
    def __init__(self, machine: Machine, values: Mapping[str, int]) -> None:
        self.machine, self.script, self.launch = machine, machine.script, machine.script.launch
        self.values = dict(values)

    def __call__(self, fault: Fault) -> Finding:
        self.fault = fault
        method = "_phase" if fault.kind in _PHASE_FAULTS else f"_{fault.kind}"
        finding: Finding = getattr(self, method)(*fault.details)
        return finding

    def _finding(self, message: str, repair: str | None, *actors: Actor, **where: Any) -> Finding:
        return Finding(
            OBLIGATIONS[self.fault.kind], message, self.launch.witness(self.values, *actors, **where), repair
        )

    def _actor(
        self, agent: int, op: Op, counters: tuple[int, ...], action: str, run: Values | None = None
    ) -> Actor:
        me, run = self.script.agents[agent], run or {}
        values = {**self.values, **self.launch.thread_values(run.get(THREAD, int(me.threads[0])))}
        values["block_x"] = self.values.get(CLUSTER, 0) * self.script.ranks + me.rank
        values |= {counter(depth).name: trips for depth, trips in enumerate(counters)}
        loops = {name: fix(value, values) for name, value in op.scope.items()}
        values |= {name: int(value) for name, value in loops.items() if value.is_const}
        return self.launch.actor(op.site, values | run, action)

    def _culprit(self, action: str, run: Values | None = None) -> Actor:
        fault = self.fault
        assert fault.op is not None
        return self._actor(fault.agent, fault.op, fault.state.counters[fault.agent], action, run)

    def _place(self, record: Record, byte: int) -> dict[str, Any]:
        buffer = record.access.buffer
        assert isinstance(buffer, SharedBuffer)
        offset = byte - buffer.offset
        left, element = offset * 8 // bits(buffer.dtype), []
        for stride in buffer.strides:
            index, left = divmod(left, max(evaluate(stride, {}), 1))
            element.append(index)
        return {"buffer": buffer.name, "element": tuple(element), "offsets": (offset,)}

    def _named(self, record: Record, byte: int) -> str:
        return f"{record.access.buffer.name}{list(self._place(record, byte)['element'])}"

    def _doing(self, record: Record, byte: int) -> str:
        return f"{record.access} at {list(self._place(record, byte)['element'])}"

    def _both(
        self, record: Record, rival: Record, made: tuple[Op, tuple[int, ...]]
    ) -> tuple[int, Actor, Actor]:
        crossings = (record.footprint.crossing(rival.footprint, group) for group in (WARP, 1))
        byte = next(
            (at for at in crossings if at is not None),
            lowest_bit(record.footprint.mask & rival.footprint.mask),
        )
        pairs = ((a, b) for a in rival.footprint.touching(byte) for b in record.footprint.touching(byte))
        first, second = max(
            pairs,
            key=lambda p: (
                p[0][THREAD] // WARP != p[1][THREAD] // WARP,
                p[0][THREAD] != p[1][THREAD],
            ),
        )
        earlier = self._actor(rival.agent, *made, self._doing(rival, byte), first)
        return byte, earlier, self._culprit(self._doing(record, byte), second)

    def _race(self, record: Record, rival: Record, _: Any, made: tuple[Op, tuple[int, ...]]) -> Finding:
        byte, *actors = self._both(record, rival, made)
        hazard = "-after-".join("write" if item.access.writes else "read" for item in (record, rival))
        wait = _WAITS.get((rival.access.kind, rival.access.writes))
        repair = "put a barrier between them"
        if wait:
            by_barrier = rival.access.kind in ("tma", "send") and rival.access.writes
            repair = (
                f"{wait} first" if by_barrier else f"{wait}, and only then pass a barrier or release the slot"
            )
        message = f"{hazard} on {self._named(record, byte)}: nothing orders the two accesses"
        return self._finding(message, repair, *actors, **self._place(record, byte))

    def _proxy(self, record: Record, rival: Record, _: Any, made: tuple[Op, tuple[int, ...]]) -> Finding:
        byte, *actors = self._both(record, rival, made)
        what = "write" if rival.access.writes else "read"
        message = f"a thread {record.access.verb} {self._named(record, byte)}"
        message += f", with no proxy fence after an ordinary {what} there"
        repair = f"run a proxy fence after the {what}, before the barrier or release that follows it"
        return self._finding(message, repair, *actors, **self._place(record, byte))

    def _overlap(self, record: Record, _: Any) -> Finding:
        byte = record.self_clash or 0
        first, *others = record.footprint.touching(byte)
        second = max(others, key=lambda run: run[THREAD] != first[THREAD], default=first)
        actors = (self._culprit(self._doing(record, byte), run) for run in (first, second))
        message = (
            f"write-after-write on {self._named(record, byte)}: one statement writes it twice, in no order"
        )
        return self._finding(message, "give each element one writer", *actors, **self._place(record, byte))

    def _unwritten(self, record: Record, unwritten: int, _: Any) -> Finding:
        byte = lowest_bit(unwritten)
        actor = self._culprit(self._doing(record, byte), record.footprint.touching(byte)[0])
        return self._finding(
            f"{self._named(record, byte)} is read before it is written",
            None,
            actor,
            **self._place(record, byte),
        )

    def _unfinished(self, record: Record, made: tuple[Op, tuple[int, ...]]) -> Finding:
        byte = lowest_bit(record.footprint.mask)
        actor = self._actor(
            record.agent, *made, self._doing(record, byte), record.footprint.touching(byte)[0]
        )
        message = f"the block may exit while a thread still {record.access}"
        repair = f"{_WAITS[record.access.kind, record.access.writes]} before the end"
        return self._finding(message, repair, actor, **self._place(record, byte))

    def _early_exit(self, rank: int) -> Finding:
        message = f"block {rank} of a cluster may exit while another still signals its mbarriers"
        return self._finding(message, "end the kernel with a cluster barrier")

    def _busy_register(self, mask: int) -> Finding:
        array, word = self.script.words.register_at(mask)
        actor = self._culprit(f"uses register {word} of {array.name}")
        message = f"{array.name} is used while a wgmma that has it is in flight"
        return self._finding(message, f"{_WAITS['wgmma', False]} first", actor, buffer=array.name)

    def _unfenced_register(self, mask: int) -> Finding:
        array, word = self.script.words.register_at(mask)
        actor = self._culprit(f"issues a wgmma on register {word} of {array.name}")
        message = f"a wgmma takes {array.name} with no wgmma fence since its last ordinary use"
        return self._finding(message, "put a wgmma fence before it", actor, buffer=array.name)

    def _reshaped_register(self, mask: int) -> Finding:
        array, word = self.script.words.register_at(mask)
        actor = self._culprit(f"issues a wgmma on register {word} of {array.name}")
        message = f"wgmmas of two shapes accumulate into {array.name} with no wgmma fence between them"
        return self._finding(message, "put a wgmma fence between them", actor, buffer=array.name)

    def _crowd(self, key: Any, expected: int, agreed: int) -> Finding:
        name = _meeting(key)
        message = f"more than its {expected} threads reach {name} at once"
        if agreed != expected:
            message = f"threads meet at {name} with different counts, {agreed} and {expected}"
        return self._finding(
            message,
            "give each group of threads its own barrier id and count",
            self._culprit(f"reaches {name}"),
        )

    def _overtaking(self, key: Any) -> Finding:
        message = (
            f"an arrival at {_meeting(key)} is not ordered after its previous use, so it may count in either"
        )
        return self._finding(
            message,
            "give each group of threads its own barrier id",
            self._culprit(f"reaches {_meeting(key)}"),
        )

    def _operand(self) -> Finding:
        return self._finding("a barrier that does not exist is used", None, self._culprit("uses it"))

    def _surplus(self, number: int, arrivals: int) -> Finding:
        barrier, to_come = self.machine.mbarriers[number], self.fault.state.mbarriers[number][1]
        message = f"{arrivals} arrivals reach {barrier.label}, which expects {to_come} more of its {barrier.arrivals}"
        return self._finding(
            message, "make its count match the arrivals", self._culprit(f"arrives on {barrier.label}")
        )

    def _bytes_before_arrival(self, number: int, _: int) -> Finding:
        return self._wrong_bytes(
            number, self._culprit(f"arrives on {self.machine.mbarriers[number].label} again")
        )

    def _wrong_bytes(self, number: int, *actors: Actor) -> Finding:
        owed = self.fault.state.mbarriers[number][2]
        label, gap = (
            self.machine.mbarriers[number].label,
            f"{abs(owed):,} bytes {'more' if owed > 0 else 'fewer'}",
        )
        message = f"{label} is told to expect {gap} than come, so its phases go wrong"
        repair = "announce exactly the bytes that the phase's TMA loads and sends bring"
        if self.script.ranks > 1 and owed > 0:
            repair += ", and have the blocks of a cluster take equal steps"
        return self._finding(message, repair, *actors)

    def _phase(self, number: int) -> Finding:
        (verb, message), label = _PHASE_FAULTS[self.fault.kind], self.machine.mbarriers[number].label
        repair = "check its count, the parities waited for, and that each use is waited for before the next"
        return self._finding(message.format(label), repair, self._culprit(f"{verb} {label}"))

    def _wrong_way(self, held: int) -> Finding:
        op, entry = self.fault.op, self.launch.program.entry_registers
        assert op is not None
        form = "an increase" if op.data else "a decrease"
        message = (
            f"role {op.site.role} moves from {held} registers to {op.count} by {form}, which is undefined"
        )
        repair = f"move to {'fewer than ' if op.data else ''}the {entry} registers at entry first"
        return self._finding(message, repair, self._culprit("runs setmaxnreg"))

    def _hasty_trade(self) -> Finding:
        message = "a warpgroup sets its registers twice with no barrier between"
        return self._finding(message, "put a barrier between them", self._culprit("runs setmaxnreg"))

    def _waiters(self, awaited: dict[int, int | None]) -> list[Actor]:
        state = self.fault.state
        shown: dict[object, Actor] = {}
        for agent, number in awaited.items():
            me = self.script.agents[agent]
            op = me.ops[state.pcs[agent] - (state.asleep >> agent & 1)]
            if op.kind == "trade":
                wanted = (op.count - self.machine.holds(state, agent)) * len(me.threads)
                action = f"waits in setmaxnreg for {wanted:,} registers, "
                action += f"and the block has {state.pools[me.rank].free:,} to give"
            elif number is None:
                key, (expected, present, _) = next(
                    item for item in state.meetings.items() if agent in item[1][2]
                )
                action = f"waits at {_meeting(key)}"
                action += (
                    ""
                    if op.kind == "warp_barrier"
                    else f", which {present} of {expected} threads have reached"
                )
            else:
                barrier, (_, to_come, owed) = self.machine.mbarriers[number], state.mbarriers[number]
                action = f"waits on {barrier.label}, which lacks {to_come} of {barrier.arrivals} arrivals"
                action += f" and {owed:,} bytes" if owed > 0 else ""
            shown.setdefault((me.rank, op.site), self._actor(agent, op, state.counters[agent], action))
        return list(shown.values())[:_MOST_WAITERS_SHOWN]

    def _bytes(self, awaited: dict[int, int | None]) -> Finding:
        number = next(n for n in awaited.values() if n is not None and not self.fault.state.mbarriers[n][1])
        return self._wrong_bytes(number, *self._waiters(awaited))

    def _stuck(self, awaited: dict[int, int | None]) -> Finding:
        agents, ranks = self.script.agents, self.script.ranks
        waiting, everyone = (
            sum(len(agents[agent].threads) for agent in awaited),
            self.launch.program.threads * ranks,
        )
        message = f"{waiting} of a {'cluster' if ranks > 1 else 'block'}'s {everyone} threads wait for ever"
        message += "; the others have finished" if waiting < everyone else ""
        repair = "make the waits, arrivals and their counts match on every path"
        state = self.fault.state
        at = [agents[i].ops[state.pcs[i] - (state.asleep >> i & 1)] for i in awaited]
        if any(op.kind == "trade" for op in at):
            repair = "lower a role's register budget, and have the others give theirs up first on every path"
        elif any(op.kind == "barrier" and op.site.conditions for op in at):
            repair = (
                "move the barrier out of the branch, or make it a named barrier of the threads that take it"
            )
        elif ranks > 1:
            repair += ", and have the blocks of a cluster take equal steps"
        return self._finding(message, repair, *self._waiters(awaited))


def _meeting(key: Any) -> str:
    return (
        "the cluster barrier"
        if key == "cluster"
        else "a warp barrier"
        if key[0] == "warp"
        else f"barrier {key[1]}"
    )
