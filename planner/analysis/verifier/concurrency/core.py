"""Runs the agents' branches, loops, accesses and groups, and notes each access that nothing orders."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from itertools import islice
from typing import Any

from tileproof.planner.analysis.verifier.concurrency.agents import Op
from tileproof.planner.analysis.verifier.concurrency.events import Events, Record
from tileproof.planner.analysis.verifier.concurrency.paths import Paths
from tileproof.planner.analysis.verifier.concurrency.script import Script
from tileproof.planner.analysis.verifier.concurrency.state import ALL, SELF, WARP_MATES, Groups, State
from tileproof.planner.analysis.verifier.work import spend

COPIES, STORES, WGMMAS, ACCUMULATORS, OPERANDS = range(5)
"""An agent's queues of groups. The last two hold masks of registers, in step with the wgmmas' reads."""

_QUEUES = {"copy": (COPIES,), "tma": (STORES,), "wgmma": (WGMMAS, ACCUMULATORS, OPERANDS)}
"""By the kind of asynchronous access. The first holds the accesses themselves."""


@dataclass(frozen=True, eq=False)
class Fault:
    kind: str
    """One of `wording.OBLIGATIONS`."""
    state: State
    agent: int
    op: Op | None
    details: tuple[Any, ...]


class Halt(Exception):
    """The run cannot be followed past a fault."""


class Core:
    """Control flow, accesses and groups. `Machine` adds the barriers."""

    def __init__(self, script: Script) -> None:
        self.script, self.agents = script, script.agents
        self.events = Events(script.agents, script.ranks)
        self.paths: Paths = Paths(script)
        self.faults: dict[Hashable, Fault] = {}
        self.latest: dict[Record, tuple[Op, tuple[int, ...]]] = {}
        """Where each access was last made, for a witness."""
        self.steps = 0
        self._depth = max(1, *(agent.depth for agent in self.agents))
        waits = (op.count for agent in self.agents for op in agent.ops if op.kind == "wait_group")
        self._deepest_wait = max(waits, default=0)
        self._handlers: list[list[Callable[[State, int, Op], bool | None]]] = [
            [getattr(self, op.kind) for op in agent.ops] for agent in self.agents
        ]

    def run_round(self, state: State) -> bool:
        """Runs each agent until it waits or ends a trip of a loop. False if none can go on afterwards."""
        # Holding back those that are ahead in an outer loop, while others can go on, keeps the states few.
        outer = [counters[: self._depth - 1] for counters in state.counters]
        last = min(filter(None, outer), default=())
        ahead = sum(1 << agent for agent, mine in enumerate(outer) if mine[: len(last)] > last)
        self._run_all_but(state, ahead)
        if ahead and not state.resting:
            self._run_all_but(state, 0)
        resting, state.resting = state.resting, 0
        return bool(resting)

    def _run_all_but(self, state: State, held: int) -> None:
        moved = True
        while moved:
            moved, before = False, self.steps
            for index, agent in enumerate(self.agents):
                ops, handlers, bit = agent.ops, self._handlers[index], 1 << index
                while (pc := state.pcs[index]) < len(ops) and not (state.asleep | state.resting | held) & bit:
                    if handlers[pc](state, index, ops[pc]) is False:
                        break
                    state.pcs[index] += 1
                    self.steps += 1
                    moved = True
                    if ops[pc].kind == "give_way":
                        break
            spend(5 + len(self.agents) + 3 * (self.steps - before))

    def fault(self, kind: str, state: State, agent: int, op: Op | None, *details: Any) -> None:
        others = [item.access for item in details if isinstance(item, Record)]
        key = (kind, op and op.site, *others)
        if key not in self.faults:
            earlier = [self.latest.get(item) for item in details if isinstance(item, Record)]
            self.faults[key] = Fault(kind, state.copy(), agent, op, (*details, *earlier))

    def _halt(self, kind: str, state: State, agent: int, op: Op, *details: Any) -> Halt:
        self.fault(kind, state, agent, op, *details)
        return Halt()

    def values(self, state: State, agent: int, op: Op) -> tuple[int, ...]:
        """An operation asks for these before it changes anything, as a fork makes it start again."""
        return tuple([self.paths.value(state, agent, term) for term in op.terms])

    # Each operation returns False if it has to wait. A jump allows for the step that follows it.

    def branch(self, state: State, agent: int, op: Op) -> None:
        if not self.paths.value(state, agent, op.terms[0]):
            state.pcs[agent] = op.jump - 1

    def give_way(self, state: State, agent: int, op: Op) -> None:
        """Lets the other agents run first."""

    def enter(self, state: State, agent: int, op: Op) -> None:
        state.counters[agent] += (0,)

    def loop(self, state: State, agent: int, op: Op) -> None:
        if not self.paths.value(state, agent, op.terms[0]):
            state.counters[agent] = state.counters[agent][:-1]
            state.pcs[agent] = op.jump - 1

    def repeat(self, state: State, agent: int, op: Op) -> None:
        *outer, trips = state.counters[agent]
        state.counters[agent] = (*outer, trips + 1)
        state.pcs[agent] = op.jump - 1
        state.resting |= 1 << agent
        if ended := self.script.slots_inside[
            op.site
        ]:  # or states would differ in slots that nothing can name
            state.slots[agent] = tuple(0 if at in ended else x for at, x in enumerate(state.slots[agent]))

    def access(self, state: State, agent: int, op: Op) -> None:
        record = self.events.record(op.data, self.values(state, agent, op), agent, self.agents[agent].rank)
        if record is None:
            return
        self.begin(state, agent, op, record)
        if record.access.kind not in _QUEUES:
            state.unseen[3 * agent + SELF] &= ~record.bit
        else:
            queue = _QUEUES[record.access.kind][0]
            *older, last = state.groups[agent][queue]
            self._set_queue(
                state, agent, queue, (*(group & ~record.bit for group in older), last | record.bit)
            )

    def begin(self, state: State, agent: int, op: Op, record: Record) -> None:
        if rivals := record.rivals & state.unseen[3 * agent + ALL]:
            clashes = rivals & state.unseen[3 * agent + SELF]
            if rivals & ~clashes & ~record.examined:
                self.events.examine(record, rivals & ~clashes)
            clashes |= rivals & (
                record.across_warps | record.across_threads & state.unseen[3 * agent + WARP_MATES]
            )
            if clashes:
                bit = clashes & -clashes
                rival = self.events.by_bit[bit]
                self.fault("race" if bit == rival.bit else "proxy", state, agent, op, record, rival)
        if record.self_clash is not None:
            self.fault("overlap", state, agent, op, record)
        if not record.reads:
            state.written |= record.bit
        elif unwritten := self.events.unwritten_bytes(record, state.written):
            self.fault("unwritten", state, agent, op, record, unwritten)
        state.happen(record.bit | record.fenced)
        self.latest[record] = op, state.counters[agent]

    def commit(self, state: State, agent: int, op: Op) -> None:
        for queue in _QUEUES[op.on]:
            groups = (*state.groups[agent][queue], 0)
            if len(groups) > self._deepest_wait + 2:  # no wait tells the two oldest apart
                groups = (groups[0] | groups[1], *groups[2:])
            self._set_queue(state, agent, queue, groups)

    def wait_group(self, state: State, agent: int, op: Op) -> None:
        kept = op.count + 1
        for queue in _QUEUES[op.on]:
            groups = state.groups[agent][queue]
            for group in groups[:-kept] if queue <= WGMMAS else ():
                state.unseen[3 * agent + SELF] &= ~group
            self._set_queue(state, agent, queue, groups[-kept:])

    def _set_queue(self, state: State, agent: int, queue: int, groups: Groups) -> None:
        while len(groups) > 1 and not groups[0]:
            groups = groups[1:]
        queues = state.groups[agent]
        state.groups[agent] = (*queues[:queue], groups, *queues[queue + 1 :])

    def proxy_fence(self, state: State, agent: int, op: Op) -> None:
        """Covers the writes known to be over, whoever made them, but only the thread's own reads."""
        state.unseen[3 * agent + SELF] &= ~(self.events.ordinary_reads[agent] << 1)
        for level in range(3 * agent, 3 * agent + 3):
            state.unseen[level] &= ~((self.events.ordinary_writes & ~state.unseen[level]) << 1)

    def _in_flight(self, state: State, agent: int, queue: int) -> int:
        mask = 0
        for group in state.groups[agent][queue]:
            mask |= group
        return mask

    def _masks(self, state: State, agent: int, op: Op) -> list[int]:
        values = iter(self.values(state, agent, op))
        return [
            each.mask(tuple(islice(values, len(each.parameters))), self.agents[agent]) for each in op.data
        ]

    def touch(self, state: State, agent: int, op: Op) -> None:
        (mask,) = self._masks(state, agent, op)
        if busy := mask & (
            self._in_flight(state, agent, ACCUMULATORS) | self._in_flight(state, agent, OPERANDS)
        ):
            self.fault("busy_register", state, agent, op, busy)
        state.unfenced[agent] |= mask

    def wgmma_fence(self, state: State, agent: int, op: Op) -> None:
        state.unfenced[agent] = 0

    def wgmma(self, state: State, agent: int, op: Op) -> None:
        result, operand = self._masks(state, agent, op)
        words, shape = self.script.words, op.site.effects.shape
        if reshaped := result & words.of_other_shapes(state.unfenced[agent], shape):
            self.fault("reshaped_register", state, agent, op, reshaped)
        state.unfenced[agent] |= words.by_shape(result, shape)
        if unfenced := (result | operand) & state.unfenced[agent]:
            self.fault("unfenced_register", state, agent, op, unfenced)
        busy = operand & self._in_flight(state, agent, ACCUMULATORS) | result & self._in_flight(
            state, agent, OPERANDS
        )
        if busy := busy | operand & result:
            self.fault("busy_register", state, agent, op, busy)
        for queue, mask in ((ACCUMULATORS, result), (OPERANDS, operand)):
            *older, last = state.groups[agent][queue]
            self._set_queue(state, agent, queue, (*older, last | mask))
