"""Barriers, mbarriers and rings: how threads learn that events are over.

One interleaving is enough. Every arrival is checked to be ordered after its barrier's previous phase, and
every wait before the next, so all interleavings pair the same arrivals with the same waits.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

from tileproof.planner.analysis.verifier.concurrency.agents import Op
from tileproof.planner.analysis.verifier.concurrency.core import Halt
from tileproof.planner.analysis.verifier.concurrency.script import Script
from tileproof.planner.analysis.verifier.concurrency.state import ALL, SELF, Pool, State
from tileproof.planner.analysis.verifier.concurrency.trades import Trades
from tileproof.planner.analysis.verifier.work import spend
from tileproof.planner.ir.memory import MBarriers, Ring, cursor_place
from tileproof.planner.ir.program import WARP

PRODUCE, ACQUIRE, RELEASE = range(3)
_NAMED_BARRIERS = 16


@dataclass(frozen=True)
class MBarrier:
    label: str
    rank: int
    arrivals: int
    gathered: int
    """Its entry in `unseen` for the current phase. The next entry is for the last completed one."""


class Machine(Trades):
    def __init__(self, script: Script) -> None:
        super().__init__(script)
        program, self._entries = script.launch.program, 3 * len(self.agents)
        self._rings = {ring.name: number for number, ring in enumerate(program.rings)}
        self.mbarriers: list[MBarrier] = []
        self._first: dict[tuple[str, int], int] = {}
        self._gathered: dict[Hashable, int] = {"cluster": self._reserve(1)}
        for rank in range(script.ranks):
            for ring in program.rings:
                self._add_mbarriers(f"{ring.name}.full", rank, ring.stages, ring.full_arrivals)
                self._add_mbarriers(f"{ring.name}.empty", rank, ring.stages, ring.empty_arrivals)
            for array in program.mbarriers:
                self._add_mbarriers(array.name, rank, array.count, array.arrivals)
        for agent in self.agents:
            for number in (op.terms[0] for op in agent.ops if op.kind in ("barrier", "barrier_arrive")):
                for id_ in range(max(number.lo, 0), min(number.hi + 1, _NAMED_BARRIERS)):
                    if (agent.rank, id_) not in self._gathered:
                        self._gathered[agent.rank, id_] = self._reserve(1)
        self._waiters = [0] * len(self.mbarriers)
        self._observed = 0
        """The events that a thread learns of by waiting: the ends of phases and meetings, and waits themselves."""
        self._arrivals: defaultdict[Hashable, int] = defaultdict(int)

    def afresh(self) -> Machine:
        """A machine for the same script that has met no events yet."""
        self.script.forget_footprints()
        return Machine(self.script)

    def _reserve(self, entries: int) -> int:
        self._entries += entries
        return self._entries - entries

    def _add_mbarriers(self, name: str, rank: int, count: int, arrivals: int) -> None:
        spend(3 * count)
        self._first[name, rank] = len(self.mbarriers)
        self.mbarriers += [MBarrier(f"{name}[{i}]", rank, arrivals, self._reserve(2)) for i in range(count)]

    def start(self) -> State:
        count, unseen = len(self.agents), [0] * self._entries
        for entry in (*self._gathered.values(), *(barrier.gathered for barrier in self.mbarriers)):
            unseen[entry] = -1  # a barrier knows nothing until a thread arrives
        return State(
            pcs=[0] * count,
            counters=[()] * count,
            cursors=[(0,) * 3 * len(self._rings)] * count,
            slots=[(0,) * len(self.script.slots)] * count,
            groups=[((0,),) * 5] * count,
            mbarriers=[(0, barrier.arrivals, 0) for barrier in self.mbarriers],
            meetings={},
            unseen=unseen,
            unfenced=[-1] * count,
            traded=[(0, 0)] * count,
            pools=[Pool()] * self.script.ranks,
        )

    def finish(self, state: State) -> None:
        """Checks a state in which no agent can go on."""
        stuck = [
            i for i, agent in enumerate(self.agents) if state.pcs[i] < len(agent.ops) or state.asleep >> i & 1
        ]
        if stuck:
            awaited = {i: self.awaited(state, i) for i in stuck}
            unpaid = [n for n in awaited.values() if n is not None and not state.mbarriers[n][1]]
            self.fault("bytes" if unpaid else "stuck", state, stuck[0], None, awaited)
            raise Halt
        for rank, unfinished in enumerate(self.events.must_finish):
            for index, agent in enumerate(self.agents):
                unfinished &= state.unseen[3 * index + SELF] if agent.rank == rank else -1
            if record := self.events.by_bit.get(unfinished & -unfinished):
                self.fault("unfinished", state, record.agent, None, record)
            elif unfinished:
                self.fault("early_exit", state, 0, None, rank)

    def _note_arrival(self, state: State, agent: int, phase: Hashable, made: bool = True) -> None:
        """An arrival that is not `made` yet is that of TMA or a send, of which no thread learns but by waiting."""
        if not self.script.coarse:
            arrival = self.events.mark("arrived", phase, agent, made)
            self._arrivals[phase] |= arrival
            state.happen(arrival)
            state.unseen[3 * agent + SELF] &= ~arrival if made else -1

    def _may_be_open(self, state: State, agent: int, ended: int, phase: Hashable, alone: bool) -> bool:
        """Whether the agent knows neither that a phase has ended, nor of all the arrivals that end it."""
        if not ended & state.unseen[3 * agent + SELF]:
            return False
        return self.script.coarse or bool(
            self._arrivals[phase] & state.unseen[3 * agent + (SELF if alone else ALL)]
        )

    def _phase_may_be_open(
        self, state: State, agent: int, number: int, parity: int, arrivals: int = 0
    ) -> bool:
        alone = 1 in (len(self.agents[agent].threads), arrivals)  # one lane releases for its warp
        return self._may_be_open(
            state, agent, self.events.mark("phase", number, parity), (number, parity), alone
        )

    # Barriers that threads meet at

    def warp_barrier(self, state: State, agent: int, op: Op) -> None:
        team = self.agents[agent].team
        if self._meet(state, ("warp", team[0]), len(team), 1, agent) is None:
            return
        everyone = mates = -1
        for member in team:
            everyone &= state.unseen[3 * member + ALL]
            mates &= state.unseen[3 * member + SELF]
        for member in team:
            state.unseen[3 * member : 3 * member + 3] = everyone, mates, mates

    def barrier(self, state: State, agent: int, op: Op) -> None:
        key = (self.agents[agent].rank, *self.values(state, agent, op))
        if key not in self._gathered:
            raise self._halt("operand", state, agent, op)
        # A named barrier counts warps, and a block's last warp as a whole one however short it is.
        threads, mine = self.script.launch.program.threads, self.agents[agent].threads
        missing = -threads % WARP
        count = len(mine) + (missing if mine[-1] == threads - 1 else 0)
        self._synchronise(state, agent, op, key, count, op.count or threads + missing, op.kind == "barrier")

    barrier_arrive = barrier

    def cluster_barrier(self, state: State, agent: int, op: Op) -> None:
        everyone = self.script.launch.program.threads * self.script.ranks
        self._synchronise(state, agent, op, "cluster", len(self.agents[agent].threads), everyone, True)

    def _synchronise(
        self, state: State, agent: int, op: Op, key: Hashable, count: int, expected: int, waits: bool
    ) -> None:
        entry, passed = self._gathered[key], self.events.mark("passed", key)
        agreed, present, _ = state.meetings.get(key, (expected, 0, ()))
        if agreed != expected or present + count > expected:
            raise self._halt("crowd", state, agent, op, key, expected, agreed)
        turn = state.turns >> entry & 1
        if self._may_be_open(state, agent, passed, (key, 1 - turn), self.agents[agent].warps == 1):
            raise self._halt("overtaking", state, agent, op, key)
        self._note_arrival(state, agent, (key, turn))
        state.unseen[entry] &= state.unseen[3 * agent + SELF]
        woken = self._meet(state, key, expected, count, agent if waits else None)
        if woken is not None:
            gathered, state.unseen[entry] = state.unseen[entry], -1
            self._observed |= passed
            state.happen(passed)
            state.turns ^= 0 if self.script.coarse else 1 << entry
            for waiter in woken:
                state.learn(waiter, gathered & ~passed)

    def _meet(
        self, state: State, key: Hashable, expected: int, count: int, waiter: int | None
    ) -> tuple[int, ...] | None:
        """Gives the agents that waited, if this arrival is the last."""
        _, present, waiting = state.meetings.pop(key, (expected, 0, ()))
        waiting += () if waiter is None else (waiter,)
        sleepers = sum(1 << index for index in waiting)
        if present + count == expected:
            state.asleep &= ~sleepers
            return waiting
        state.meetings[key] = expected, present + count, waiting
        state.asleep |= sleepers
        return None

    # mbarriers, and the rings made of them

    def _indexed(self, state: State, agent: int, op: Op, array: MBarriers, index: int, rank: int) -> int:
        if not (0 <= index < array.count and 0 <= rank < self.script.ranks):
            raise self._halt("operand", state, agent, op)
        return self._first[array.name, rank] + index

    def _cursor(self, state: State, agent: int, ring: Ring, which: int) -> tuple[int, int]:
        return cursor_place(state.cursors[agent][3 * self._rings[ring.name] + which], ring.stages)

    def _advance(self, state: State, agent: int, ring: Ring, which: int) -> None:
        cursors, place = list(state.cursors[agent]), 3 * self._rings[ring.name] + which
        cursors[place] = (cursors[place] + 1) % (2 * ring.stages)
        state.cursors[agent] = tuple(cursors)

    def _target(self, state: State, agent: int, op: Op) -> tuple[int, int]:
        """The mbarrier and the parity that an operation waits for."""
        rank = self.agents[agent].rank
        if op.kind == "wait":
            index, parity = self.values(state, agent, op)
            return self._indexed(state, agent, op, op.on, index, rank), parity & 1
        ring = op.on
        side, which, phase = (
            ("full", ACQUIRE, ring.consumer_phase)
            if op.kind == "take_full"
            else ("empty", PRODUCE, ring.producer_phase)
        )
        slot, wraps = self._cursor(state, agent, ring, which)
        return self._first[f"{ring.name}.{side}", rank] + slot, (phase ^ wraps) & 1

    def awaited(self, state: State, agent: int) -> int | None:
        """The mbarrier that a stuck agent waits on; None if it waits for something else."""
        if state.asleep >> agent & 1 or (op := self.agents[agent].ops[state.pcs[agent]]).kind == "trade":
            return None
        return self._target(state, agent, op)[0]

    def wait(self, state: State, agent: int, op: Op) -> bool:
        number, parity = self._target(state, agent, op)
        if state.mbarriers[number][0] == parity:
            return False
        if self._phase_may_be_open(state, agent, number, 1 - parity):
            raise self._halt("early_wait", state, agent, op, number)
        state.learn(agent, state.unseen[self.mbarriers[number].gathered + 1])
        waited = self.events.mark("waited", number, agent)
        self._waiters[number] |= waited
        self._observed |= waited
        state.happen(waited)
        state.unseen[3 * agent + SELF] &= ~waited
        return True

    def take_empty(self, state: State, agent: int, op: Op) -> bool:
        return self._take(state, agent, op, PRODUCE)

    def take_full(self, state: State, agent: int, op: Op) -> bool:
        taken = self._take(state, agent, op, ACQUIRE)
        if taken:
            self._advance(state, agent, op.on, ACQUIRE)
        return taken

    def _take(self, state: State, agent: int, op: Op, which: int) -> bool:
        if not self.wait(state, agent, op):
            return False
        slots = list(state.slots[agent])
        slots[self.script.slots.index(op.site.slot.name)] = self._cursor(state, agent, op.on, which)[0]
        state.slots[agent] = tuple(slots)
        return True

    def arrive(self, state: State, agent: int, op: Op) -> None:
        index, announced, rank = self.values(state, agent, op)
        number, count = (
            self._indexed(state, agent, op, op.on, index, rank),
            len(self.agents[agent].threads),
        )
        self._count(state, agent, op, [number], count, announced * count)

    def fill(self, state: State, agent: int, op: Op) -> None:
        (announced,), ring, count = (
            self.values(state, agent, op),
            op.on,
            len(self.agents[agent].threads),
        )
        number = (
            self._first[f"{ring.name}.full", self.agents[agent].rank]
            + self._cursor(state, agent, ring, PRODUCE)[0]
        )
        self._count(state, agent, op, [number], count, announced * count)
        self._advance(state, agent, ring, PRODUCE)

    def release(self, state: State, agent: int, op: Op) -> None:
        me, ring = self.agents[agent], op.on
        if me.team[0] == agent:
            slot = self._cursor(state, agent, ring, RELEASE)[0]
            ranks = range(self.script.ranks) if ring.cluster_wide else [me.rank]
            numbers = [self._first[f"{ring.name}.empty", rank] + slot for rank in ranks]
            self._count(state, agent, op, numbers, me.warps, 0)
        self._advance(state, agent, ring, RELEASE)

    def skip(self, state: State, agent: int, op: Op) -> None:
        for which in (ACQUIRE, RELEASE) * op.count:
            self._advance(state, agent, op.on, which)

    def signal(self, state: State, agent: int, op: Op) -> None:
        index, mask, *parameters = self.values(state, agent, op)
        for rank in (rank for rank in range(self.script.ranks) if mask >> rank & 1):
            if isinstance(ring := op.on, Ring):
                number = self._first[f"{ring.name}.full", rank] + self._cursor(state, agent, ring, PRODUCE)[0]
            else:
                number = self._indexed(state, agent, op, op.on, index, rank)
            self._deliver(state, agent, op, number, parameters)

    def send(self, state: State, agent: int, op: Op) -> None:
        index, rank, *parameters = self.values(state, agent, op)
        self._deliver(state, agent, op, self._indexed(state, agent, op, op.on, index, rank), parameters)

    def _deliver(self, state: State, agent: int, op: Op, number: int, parameters: list[int]) -> None:
        """A write to the block of an mbarrier, which only that mbarrier's phase shows to be over."""
        barrier, landed = self.mbarriers[number], 0
        if record := self.events.record(op.data, tuple(parameters), agent, barrier.rank):
            self.begin(state, agent, op, record)
            landed = record.bit
        # The write orders no other access, but it does start after the phases and waits that its issuer saw end.
        ended = self._observed & ~state.unseen[3 * agent + SELF]
        state.unseen[barrier.gathered] &= ~(landed | ended)
        self._count(state, agent, op, [number], 0, -op.data.access.nbytes * len(self.agents[agent].threads))

    def _count(
        self, state: State, agent: int, op: Op, numbers: list[int], arrivals: int, nbytes: int
    ) -> None:
        completed = []
        for number in numbers:
            barrier, (parity, to_come, owed) = self.mbarriers[number], state.mbarriers[number]
            if arrivals > to_come:
                raise self._halt(
                    "surplus" if to_come else "bytes_before_arrival", state, agent, op, number, arrivals
                )
            if self._phase_may_be_open(state, agent, number, 1 - parity, arrivals):
                raise self._halt("early_signal", state, agent, op, number)
            self._note_arrival(state, agent, (number, parity), arrivals > 0)
            if arrivals and barrier.rank != self.agents[agent].rank:
                sent = self.events.mark("remote", agent, barrier.rank)
                self.events.must_finish[barrier.rank] |= sent
                state.happen(sent)
                state.unseen[3 * agent + SELF] &= ~sent
            if arrivals:
                state.unseen[barrier.gathered] &= state.unseen[3 * agent + SELF]
            state.mbarriers[number] = parity, to_come - arrivals, owed + nbytes
            if state.mbarriers[number][1:] == (0, 0):
                completed.append(number)
        # The barriers that one release signals get the same arrivals, so each phase's end tells of the others'.
        ends = sum(self.events.mark("phase", number, state.mbarriers[number][0]) for number in completed)
        if ends:
            self._observed |= ends
            state.happen(ends)
        for number in completed:
            barrier = self.mbarriers[number]
            gathered = state.unseen[barrier.gathered]
            if gathered & self._waiters[number]:
                raise self._halt("missed_phase", state, agent, op, number)
            state.unseen[barrier.gathered : barrier.gathered + 2] = -1, gathered & ~ends
            state.mbarriers[number] = 1 - state.mbarriers[number][0], barrier.arrivals, 0
