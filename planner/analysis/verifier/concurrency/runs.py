"""Runs of single clusters with real sizes, in which every fault is real."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import product
from typing import Any

from tileproof.constraints.errors import Undecided
from tileproof.constraints.evaluate import evaluate
from tileproof.constraints.expr import CONTENTS, Expr, all_of, integer, variables
from tileproof.planner.analysis.verifier.concurrency.core import Fault, Halt
from tileproof.planner.analysis.verifier.concurrency.events import Record
from tileproof.planner.analysis.verifier.concurrency.footprints import lowest_bit
from tileproof.planner.analysis.verifier.concurrency.machine import Machine
from tileproof.planner.analysis.verifier.concurrency.paths import OnePath
from tileproof.planner.analysis.verifier.concurrency.script import Script
from tileproof.planner.analysis.verifier.concurrency.wording import OBLIGATIONS, Wording
from tileproof.planner.analysis.verifier.context import Context
from tileproof.planner.analysis.verifier.lookups import has_lookups
from tileproof.planner.analysis.verifier.sites import CLUSTER
from tileproof.planner.analysis.verifier.terms import Rewriter, Values, cases, fix, names
from tileproof.planner.ir.program import BLOCK_AXES
from tileproof.planner.ir.statements import Index

MOST_STEPS = 3_000_000
STEPS_AFTER_A_FAULT = 5_000
_SAMPLE_STEPS = 150_000
_MOST_RUNS = 8192
_MOST_EVENTS_KEPT = 128  # each new event is compared with all those kept from earlier runs


class Runs:
    def __init__(self, context: Context) -> None:
        self.context, self.launch = context, context.launch
        self.refuted: set[str] = set()
        self.clean = 0
        self._tried: dict[object, bool] = {}
        self._machine: Machine | None = None
        self._prepared = False
        program = self.launch.program
        self._extents = {
            CLUSTER: program.grid[0] // program.cluster,
            "block_y": program.grid[1],
            "block_z": program.grid[2],
        }

    def follow(self, conditions: list[Expr]) -> None:
        """Runs a case that makes these choices, or failing that as many of the first ones as is possible."""
        script = self._shared_machine()
        facts = script.script.facts if script else []
        while True:
            try:
                least = [*self.launch.program.sizes, *variables(*conditions).values()]
                values = self.context.prover.example([*facts, *conditions], least)
            except Undecided:
                return
            if values is not None:
                self._run(values, _SAMPLE_STEPS)
                return
            if not conditions:
                return
            conditions = conditions[: len(conditions) // 2]

    def supply(self, fault: Fault) -> None:
        """Runs a case whose inputs make the fault's accesses meet, if what they touch depends on those."""
        accesses = [item.access for item in fault.details if isinstance(item, Record)]
        if not any(has_lookups(each.position, each.active, *each.site.conditions) for each in accesses):
            return
        launch, first, last = self.launch, accesses[0], accesses[-1]
        shared = launch.size_names | {*BLOCK_AXES, CONTENTS.name}
        own = variables(*launch.order(last.site), last.position, last.active, *launch.facts_at(last.site))
        other = Rewriter.by_name({n: integer(f"{n}'", v.lo, v.hi) for n, v in own.items() if n not in shared})
        conditions = [*launch.facts_at(first.site), first.active]
        least = launch.order(first.site)
        if fault.kind == "unwritten":
            byte = lowest_bit(fault.details[1])
            conditions += [first.position <= byte, byte < first.position + first.nbytes]
        else:
            gap = other(last.position) - first.position
            conditions += [*map(other, (*launch.facts_at(last.site), last.active)), gap < first.nbytes]
            conditions += [-gap < last.nbytes, other(launch.thread) != launch.thread]
            least += map(other, launch.order(last.site))
        with suppress(Undecided):
            if (values := self.context.prover.example(conditions, least)) is not None:
                self._run(
                    values | {CLUSTER: values.get("block_x", 0) // launch.program.cluster}, _SAMPLE_STEPS
                )

    def sample(self, places: Sequence[int] = (0, 37, 127, 1000, -1)) -> None:
        """The first and last cluster, with each size at these places among its values."""
        for place, last in product(places, (False, True)):
            if not self.refuted:
                sizes = {
                    size.name: (size.domain[place:] or size.domain[-1:])[0]
                    for size in self.launch.program.sizes
                }
                blocks = {
                    name: evaluate(extent, sizes) - 1 if last else 0 for name, extent in self._extents.items()
                }
                self._run(sizes | blocks, _SAMPLE_STEPS)

    def exhaust(self) -> bool:
        """Whether there were few enough cases to run them all to the end, with no fault."""
        machine, left = self._shared_machine(), MOST_STEPS
        sizes = self.launch.program.sizes
        mentioned = set(self._extents)
        if machine:
            terms = (term for agent in machine.agents for op in agent.ops for term in op.terms)
            mentioned = set().union(*map(names, terms))
        loads = any(isinstance(site.statement, Index) for site in self.launch.sites)
        if CONTENTS.name in mentioned or (loads and not machine):
            return False
        blocks = [extent.hi if name in mentioned else 1 for name, extent in self._extents.items()]
        # One value stands for a size that only says how many blocks of the same kind there are.
        counted = (
            names(extent) for name, extent in self._extents.items() if name in mentioned or extent.lo < 1
        )
        telling = mentioned.union(*counted) if machine else self.launch.size_names
        domains = [size.domain if size.name in telling else size.domain[:1] for size in sizes]
        if cases(domains) * math.prod(blocks) > (_MOST_RUNS if machine else _MOST_RUNS // 64):
            return False
        for values in self._cases(domains, blocks):
            if machine and len(machine.events.by_bit) > _MOST_EVENTS_KEPT:
                machine = self._machine = machine.afresh()
            before = machine.steps if machine else 0
            if not self._run(values, left if machine else _SAMPLE_STEPS, again=True) or self.refuted:
                return False
            left -= machine.steps - before if machine else 0
        return True

    def _cases(self, domains: Sequence[Sequence[Any]], blocks: list[int]) -> Iterator[Values]:
        sizes = self.launch.program.sizes
        for chosen in product(*domains):
            values = {size.name: value for size, value in zip(sizes, chosen, strict=True)}
            counts = (
                min(most, evaluate(extent, values))
                for most, extent in zip(blocks, self._extents.values(), strict=True)
            )
            for block in product(*map(range, counts)):
                yield values | dict(zip(self._extents, block, strict=True))

    def _shared_machine(self) -> Machine | None:
        """One machine for all cases, unless which threads go together depends on the case."""
        if not self._prepared:
            self._prepared = True
            try:
                self._machine = Machine(Script(self.context, "exact"))
            except Undecided:
                self._machine = None
        return self._machine

    def _run(self, given: Values, most_steps: int, again: bool = False) -> bool:
        """Whether the case ran to its end. With `again`, one that was cut short before is given another try."""
        values = {size.name: given.get(size.name, size.lo) for size in self.launch.program.sizes}
        values |= {name: given.get(name, 0) for name in self._extents}
        values |= {name: value for name, value in given.items() if name.endswith("]")}  # inputs' elements
        key = tuple(values.items())
        if not fix(
            all_of(*(extent > values[name] for name, extent in self._extents.items())), values
        ).payload:
            return True  # no such block is launched
        if key not in self._tried or (again and not self._tried[key]):
            try:
                machine = self._shared_machine() or Machine(Script(self.context, "exact", values))
                self._tried[key] = self._run_on(machine, values, machine.steps + most_steps)
            except Undecided:
                self._tried[key] = False
        return self._tried[key]

    def _run_on(self, machine: Machine, values: Values, last_step: int) -> bool:
        machine.paths, machine.faults = OnePath(machine.script, values), {}
        state, ended = machine.start(), False
        try:
            while machine.run_round(state):
                if machine.faults:
                    last_step = min(last_step, machine.steps + STEPS_AFTER_A_FAULT)
                if machine.steps > last_step:
                    break
            else:
                machine.finish(state)
                ended = True
        except (Halt, Undecided):  # the faults up to there are real
            pass
        word = Wording(machine, values)
        for fault in machine.faults.values():
            also = ("deadlock",) if fault.kind == "bytes" else ()
            self.context.ledger.refute(word(fault), *also)
            self.refuted.update((OBLIGATIONS[fault.kind], *also))
        self.clean += ended and not machine.faults
        return ended
