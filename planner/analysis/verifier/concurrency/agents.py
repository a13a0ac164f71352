"""Divides a block's threads into agents, each with a flat list of operations.

An agent is a set of threads that take the same path through every barrier, wait and asynchronous copy. A team
is the agents that share warps, such as lane 0 of eight warps and their other lanes.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from tileproof.constraints.errors import Undecided
from tileproof.constraints.expr import FALSE, TRUE, Expr, all_of, lift
from tileproof.planner.analysis.verifier.lookups import has_lookups
from tileproof.planner.analysis.verifier.sites import THREAD_NAMES, Site, SymbolicLaunch
from tileproof.planner.analysis.verifier.terms import (
    Ints,
    Rewriter,
    conjuncts,
    names,
    parts_over,
    tabulate,
)
from tileproof.planner.analysis.verifier.work import spend
from tileproof.planner.ir.program import WARP

_MOST_AGENTS = 80
_MOST_DIVERGING = 9  # each may take a loaded branch or not, so the paths double


@dataclass(eq=False)
class Op:
    kind: str
    """The method of `Machine` that runs it."""
    site: Site
    scope: Mapping[str, Expr]
    """What the enclosing loops' variables stand for."""
    terms: tuple[Expr, ...] = ()
    """The values that it needs. In an agent's list they do not depend on the thread."""
    data: Any = None
    _: KW_ONLY
    on: Any = None
    count: int = 0
    """These two are those of its `Sync`."""
    body: list[Op] = field(default_factory=list)
    jump: int = 0


@dataclass(eq=False)
class Agent:
    rank: int
    threads: Ints
    team: tuple[int, ...]
    """The agents, by number, that have lanes in the same warps. The first has lane 0."""
    ops: list[Op]
    depth: int
    """How deep its loops nest."""
    warps: int

    @cached_property
    def loops_entered(self) -> list[tuple[int, ...]]:
        """At each operation, for each depth, how many loops of that depth start before it."""
        counts, found = [0] * self.depth, []
        for op in self.ops:
            found.append(tuple(counts))
            if op.kind == "enter":
                counts[op.data] += 1
        return found

    def loop_test(self, pc: int, depth: int) -> int:
        """Tells apart the tests of the last loop at this depth that it has come to."""
        loops = (op for op in self.ops[pc::-1] if op.kind == "loop" and op.data == depth)
        return next((id(op.terms[0]) for op in loops), 0)


def add_agents(agents: list[Agent], launch: SymbolicLaunch, rank: int, ops: list[Op]) -> None:
    """Appends those of one block of the cluster."""
    count = launch.program.threads
    values = launch.thread_values(np.arange(count))
    columns: dict[bytes, Ints] = {}

    def tell_apart(body: list[Op], reach: Any) -> None:
        for op in body:
            for part in (part for term in op.terms for part in parts_over(term, THREAD_NAMES)):
                column = np.where(reach, tabulate([part], values)[0], -(2**62)).astype(np.int64)
                columns[column.tobytes()] = column
                if has_lookups(*op.terms) and len(np.unique(column)) > _MOST_DIVERGING:
                    raise Undecided("each thread's own data decides which barriers it meets")
            own = [c for c in conjuncts(*op.terms) if names(c) <= THREAD_NAMES] if op.kind == "branch" else []
            tell_apart(op.body, reach & tabulate([all_of(*own)], values)[0] if own else reach)

    tell_apart(ops, np.ones(count, bool))
    table = np.stack([np.zeros(count, np.int64), *columns.values()], axis=1)
    kinds = np.unique(table, axis=0, return_inverse=True)[1].ravel()
    teams: dict[bytes, list[int]] = {}
    for first in range(0, count, WARP):
        teams.setdefault(kinds[first : first + WARP].tobytes(), []).append(first)
    for firsts in teams.values():
        lanes = kinds[firsts[0] : firsts[0] + WARP]
        distinct = list(dict.fromkeys(lanes.tolist()))
        team = tuple(range(len(agents), len(agents) + len(distinct)))
        if team[-1] >= _MOST_AGENTS * (rank + 1):
            raise Undecided("its threads take too many different paths through the barriers")
        for kind in distinct:
            threads = (np.array(firsts)[:, None] + np.flatnonzero(lanes == kind)).ravel()
            at = {axis: lift(value) for axis, value in launch.thread_values(int(threads[0])).items()}
            flat: list[Op] = []
            _flatten(ops, Rewriter.by_name(at), flat)
            depth = max((op.data + 1 for op in flat if op.kind == "enter"), default=0)
            agents.append(Agent(rank, threads, team, flat, depth, len(firsts)))


def _flatten(ops: list[Op], as_agent: Rewriter, flat: list[Op]) -> None:
    """Appends one agent's operations, with jumps for the branches and loops that it cannot decide yet."""
    for op in ops:
        spend(10)
        mine = replace(op, terms=tuple(map(as_agent, op.terms)), body=[])
        if op.kind not in ("branch", "loop"):
            flat.append(mine)
        elif op.kind == "branch" and mine.terms[0] is TRUE:
            _flatten(op.body, as_agent, flat)
        elif mine.terms[0] is not FALSE:
            before = len(flat)
            flat += [replace(mine, kind="enter", terms=()), mine] if op.kind == "loop" else [mine]
            inside = len(flat)
            _flatten(op.body, as_agent, flat)
            if len(flat) == inside:
                del flat[before:]
            elif op.kind == "loop":
                flat.append(replace(mine, kind="repeat", terms=(), jump=inside - 1))
            mine.jump = len(flat)
