"""Races in shared memory, reads before writes there, and barriers, for any number of trips.

The agents of one cluster are run over every path that Z3 cannot rule out, until no new state appears. If
that finds nothing, nothing can happen. A fault on such a path is only a suspicion: it becomes a finding once
it recurs in a run with real sizes, blocks and counters.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable

from tileproof.constraints.errors import Undecided
from tileproof.constraints.expr import Expr
from tileproof.planner.analysis.verifier.concurrency.core import Fault, Halt
from tileproof.planner.analysis.verifier.concurrency.machine import Machine
from tileproof.planner.analysis.verifier.concurrency.paths import AllPaths, Fork
from tileproof.planner.analysis.verifier.concurrency.runs import MOST_STEPS, STEPS_AFTER_A_FAULT, Runs
from tileproof.planner.analysis.verifier.concurrency.script import Script
from tileproof.planner.analysis.verifier.concurrency.state import State
from tileproof.planner.analysis.verifier.concurrency.wording import OBLIGATIONS
from tileproof.planner.analysis.verifier.context import Context
from tileproof.planner.analysis.verifier.lookups import has_lookups
from tileproof.planner.analysis.verifier.terms import names

_ALL = frozenset(OBLIGATIONS.values())
_ATTEMPTS = ((1, True), (2, False), (9, False))  # (window, coarse), from the quickest to the most precise
_MOST_SUSPICIONS_TRIED = 4


def check_concurrency(context: Context) -> None:
    runs, undecided, reason = Runs(context), _ALL, ""
    postponed: list[tuple[AllPaths, Fault]] = []
    for window, coarse in _ATTEMPTS:
        try:
            machine = Machine(Script(context, "coarse" if coarse else "fine"))
            if coarse and _loops_differ(machine.script):
                continue
            paths = machine.paths = AllPaths(machine.script, context.prover, window, coarse)
            complete = _explore(machine, paths)
        except Undecided as error:
            reason = str(error)
            if coarse:
                continue
            break
        faults = list(machine.faults.values())
        undecided &= frozenset(OBLIGATIONS[fault.kind] for fault in faults) if complete else _ALL
        if not undecided:
            return
        reason = "a path that could not be ruled out has a fault" if faults else "its loops did not settle"
        suspicions = [(paths, fault) for fault in faults[:_MOST_SUSPICIONS_TRIED]]
        terms = (term for agent in machine.agents for op in agent.ops for term in op.terms)
        if coarse and faults and has_lookups(*terms):
            postponed = (
                suspicions  # finding inputs for one costs more than a finer attempt, which may clear it
            )
            continue
        _pursue(runs, suspicions)
        runs.sample((0, 37))  # long runs can wait, since a finer attempt may clear the suspicions
        if runs.refuted or not faults:
            break
    _pursue(runs, postponed)
    runs.sample()
    if runs.refuted or not runs.exhaust():
        note = f"not proved for all runs, as {reason}; {runs.clean} runs of single blocks or clusters had no fault"
        context.ledger.leave_open(
            "not followed past the fault" if runs.refuted else note, *(undecided - runs.refuted)
        )


def _loops_differ(script: Script) -> bool:
    """Whether sizes end a loop differently in each block. Taken as unrelated, the ends multiply the states."""
    tests: list[set[Expr]] = [set() for _ in range(script.ranks)]
    for agent in script.agents:
        ends = (op.terms[0] for op in agent.ops if op.kind == "loop")
        tests[agent.rank].update(end for end in ends if names(end) & script.launch.size_names)
    return any(each != tests[0] for each in tests)


def _pursue(runs: Runs, suspicions: list[tuple[AllPaths, Fault]]) -> None:
    for paths, fault in suspicions:
        if OBLIGATIONS[fault.kind] not in runs.refuted:
            runs.follow(paths.conditions(fault.state))
        if OBLIGATIONS[fault.kind] not in runs.refuted:
            runs.supply(fault)


def _explore(machine: Machine, paths: AllPaths) -> bool:
    """False if it stopped before the states were closed under every step."""
    reached: dict[Hashable, State] = {}
    queue: deque[State] = deque([machine.start()])
    patience = MOST_STEPS
    while queue:
        if machine.faults:
            patience = min(patience, machine.steps + 20 * STEPS_AFTER_A_FAULT)
        if machine.steps > patience:
            return False
        state = queue.popleft()
        try:
            if not machine.run_round(state):
                machine.finish(state)
                continue
        except Fork as fork:
            for value in fork.values:
                queue.appendleft(state.copy())
                paths.assume(queue[0], fork.question, value)
            continue
        except Halt:
            return False
        paths.generalise(state)
        key = state.control()
        if key not in reached or state.weaken_to(reached[key]):
            machine.events.keep(0 if key in reached else state.nbytes)
            reached[key] = state.copy()
            queue.append(state)
    return True
