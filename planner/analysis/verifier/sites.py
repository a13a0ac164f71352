"""A program as the checks read it: each statement with its enclosing loops and conditions.

Names given by `Let` are inlined. Every variable is made anew, with bounds that follow from the launch and the
loops, so nothing here rests on the bounds that the IR declares.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, assert_never

import numpy as np

from tileproof.constraints.evaluate import evaluate
from tileproof.constraints.expr import FALSE, TRUE, Expr, element_name, integer, lift, maximum
from tileproof.planner.analysis.verifier.cursors import Cursor, slot_facts
from tileproof.planner.analysis.verifier.data import Data, Known, holds
from tileproof.planner.analysis.verifier.lookups import elements, with_contents
from tileproof.planner.analysis.verifier.report import Actor, Triple, Witness
from tileproof.planner.analysis.verifier.terms import (
    Rewriter,
    Values,
    conjuncts,
    fix,
    in_lowest_terms,
    index_variable,
    names,
)
from tileproof.planner.analysis.verifier.work import spend
from tileproof.planner.ir import statements as s
from tileproof.planner.ir.effects import Effects
from tileproof.planner.ir.memory import integer_range
from tileproof.planner.ir.program import BLOCK_AXES, THREAD_AXES, WARP, Program
from tileproof.planner.ir.traversal import map_expressions
from tileproof.targets.dtypes import itemsize, numpy_dtype

THREAD_NAMES = frozenset(THREAD_AXES)
CLUSTER = "cluster#"
"""The variable that numbers the clusters along x."""
_MOST_GUARDED_TRIPS = 4096


@dataclass(frozen=True, eq=False)
class Loop:
    var: Expr
    start: Expr
    stop: Expr
    step: Expr
    trip: Expr
    """Counts the trips from zero."""
    shown: tuple[str, Expr]
    """The loop's name in the source, and its value."""

    @property
    def values(self) -> range | None:
        """The variable's values, where they are constants."""
        bounds = (self.start, self.stop, self.step)
        return range(*map(int, bounds)) if all(bound.is_const for bound in bounds) else None

    @property
    def needs_trip(self) -> bool:
        """Whether the variable's range holds values that the loop skips, besides those past `stop`."""
        return not (self.start.is_const and self.step.is_const and self.start.lo % self.step.lo == 0)

    @property
    def counted(self) -> Expr:
        return self.start + self.step * self.trip

    @property
    def facts(self) -> list[Expr]:
        return conjuncts(self.var < self.stop, self.var == self.counted if self.needs_trip else TRUE)

    @property
    def key(self) -> tuple[int, ...]:
        """Equal for loops with the same variable and bounds."""
        return tuple(map(id, (self.var, self.start, self.stop, self.step)))


@dataclass(frozen=True, eq=False)
class Site:
    """A statement. A role appears as the `If` that selects its warps.

    One that sets its registers also stands first in that `If`, with no body, for its setmaxnreg.
    """

    statement: s.AnyStatement
    loops: tuple[Loop, ...]
    conditions: tuple[Expr, ...]
    role: str
    body: tuple[Site, ...] = ()
    loop: Loop | None = None
    """The loop that a `For` runs."""

    @property
    def effects(self) -> Effects:
        return self.statement.effects

    @property
    def bounds(self) -> list[Expr]:
        return [bound for loop in self.loops for bound in (loop.start, loop.stop, loop.step)]

    @property
    def cursor(self) -> Cursor | None:
        """The cursor from which the statement takes a slot, if it takes one."""
        takes = (sync for sync in self.effects.syncs if sync.kind in ("take_empty", "take_full"))
        return next(((sync.on, sync.kind) for sync in takes), None)

    @property
    def slot(self) -> Expr:
        """The variable that a statement with a cursor binds."""
        assert isinstance(self.effects.binds, Expr)
        return self.effects.binds


def every_site(body: Sequence[Site]) -> Iterator[Site]:
    for site in body:
        yield site
        yield from every_site(site.body)


@dataclass(frozen=True)
class _Scope:
    terms: dict[str, Expr]
    """What each variable stands for."""
    known: Known

    def inner(self, bound: Mapping[str, Expr] | None = None) -> _Scope:
        return _Scope({**self.terms, **(bound or {})}, dict(self.known))


class SymbolicLaunch:
    """One program, with its variables and its sites."""

    def __init__(self, program: Program, earlier: Sequence[Program] = ()) -> None:
        self.program = program
        self.threads = [
            index_variable(*axis) for axis in zip(THREAD_AXES, (n - 1 for n in program.block), strict=True)
        ]
        self.blocks = [
            index_variable(*axis) for axis in zip(BLOCK_AXES, (n.hi - 1 for n in program.grid), strict=True)
        ]
        self.cluster = index_variable(CLUSTER, program.grid[0].hi // program.cluster - 1)
        x, y, _ = program.block
        self.thread = self.threads[0] + self.threads[1] * x + self.threads[2] * (x * y)
        self.size_names = frozenset(size.name for size in program.sizes)
        self.facts = conjuncts(
            *(block < extent for block, extent in zip(self.blocks, program.grid, strict=True))
        )
        self.declarations: list[tuple[Site, Expr, Expr]] = []
        """Each variable as the IR declares it, with a place where it is used and the value that it has there."""
        self._data, terms = Data(self, earlier), {size.name: size for size in program.sizes}
        terms.update(zip((*THREAD_AXES, *BLOCK_AXES), (*self.threads, *self.blocks), strict=True))
        self.body = self._sites(program.body, _Scope(terms, {}), Site(s.Comment(""), (), (), ""))
        self.sites = list(every_site(self.body))
        self.slots = list(dict.fromkeys(site.slot.name for site in self.sites if site.cursor))
        """The ring slots' names."""
        self._slot_facts: dict[Site, Expr] = {}

    def in_cluster(self, node: Expr, cluster: Expr, rank: Expr) -> Expr | None:
        """A rule for a `Rewriter`, which restates `block_x` by its cluster and its rank there."""
        ranks, block = self.program.cluster, self.blocks[0]
        if node.op in ("div", "mod") and node.args[0] is block and node.args[1].is_const:
            divisor = node.args[1].lo  # what the blocks of a cluster agree on must be the same term for all
            if node.op == "div" and divisor % ranks == 0:
                return cluster // (divisor // ranks)
            if node.op == "mod" and ranks % divisor == 0:
                return rank % divisor
        return cluster * ranks + rank if node.op == "var" and node is block else None

    def facts_at(self, site: Site, *about: Expr) -> list[Expr]:
        """What is true exactly when a thread runs the site, and of the slots that that or `about` mention."""
        slots = map(self.slot_fact, self.slots_at(site, *about).values())
        return [*self.facts, *(fact for loop in site.loops for fact in loop.facts), *site.conditions, *slots]

    def slots_at(self, site: Site, *about: Expr) -> dict[str, Site]:
        """The slots that the site's loops and conditions or `about` mention, each with the site that took it."""
        mentioned = frozenset().union(*map(names, (*site.bounds, *site.conditions, *about)))
        wanted = [name for name in self.slots if name in mentioned]
        earlier = self.sites[: self.sites.index(site) + 1] if wanted and site in self.sites else ()
        takes = {take.slot.name: take for take in earlier if take.cursor}
        return {name: takes[name] for name in wanted if name in takes}

    def slot_fact(self, take: Site) -> Expr:
        if take not in self._slot_facts and (cursor := take.cursor):
            self._slot_facts.update(slot_facts(self.body, cursor, frozenset(self.slots)))
        return self._slot_facts[take]

    def order(self, site: Site) -> list[Expr]:
        """What a witness should have small, most wanted first."""
        return [*self.program.sizes, *self.blocks[::-1], *(loop.var for loop in site.loops), self.thread]

    def thread_values(self, thread: Any) -> dict[str, Any]:
        """The coordinates of a thread, or of an array of them, given by number."""
        x, y, _ = self.program.block
        return dict(zip(THREAD_AXES, (thread % x, thread // x % y, thread // (x * y)), strict=True))

    def actor(self, site: Site, values: Mapping[str, int], action: str) -> Actor:
        def triple(axes: Sequence[str]) -> Triple:
            x, y, z = (int(values.get(axis, 0)) for axis in axes)
            return x, y, z

        shown = (
            (name, fix(with_contents(value, values), values))
            for name, value in (loop.shown for loop in site.loops)
        )
        iteration = {name: int(value) for name, value in shown if value.is_const}
        role = f" ({site.role})" if site.role else ""
        return Actor(triple(BLOCK_AXES), triple(THREAD_AXES), action + role, iteration)

    def witness(self, values: Values, *actors: Actor, **where: Any) -> Witness:
        sizes = {size.name: values.get(size.name, size.lo) for size in self.program.sizes}
        loaded = {
            element_name(name, at) if at else name: self._shown(name, value, sizes)
            for (name, at), value in sorted(elements(values).items())
        }
        return Witness(self.program.name, actors, sizes=sizes, loaded=loaded, **where)

    def _shown(self, name: str, term: int, sizes: Values) -> float:
        """An input's element, or a scalar, from its term."""
        tensor = next((tensor for tensor in self.program.tensors if tensor.name == name), None)
        if tensor and tensor.values:
            return int(min(max(term, evaluate(tensor.values[0], sizes)), evaluate(tensor.values[1], sizes)))
        if integer_range(dtype := tensor.dtype if tensor else "f32"):
            return term
        return float(np.array(term, f"u{itemsize(dtype)}").view(numpy_dtype(dtype)))

    def _sites(self, body: Sequence[s.AnyStatement], outer: _Scope, around: Site) -> tuple[Site, ...]:
        scope, sites = outer.inner(), []

        def resolve(node: Expr) -> Expr | None:
            if node.op in ("eq", "ne") and node.args[0].op == "var" and node.args[1] is lift(0):
                test = holds(inline(node.args[0]))
                return test if node.op == "ne" else ~test
            if node.op != "var":
                return in_lowest_terms(inline.inside(node))
            if node is not scope.terms[node.name]:
                self.declarations.append((around, node, scope.terms[node.name]))
            return scope.terms[node.name]

        inline = Rewriter(resolve)
        for statement in body:
            spend(40)
            match statement:
                case s.Comment():
                    pass
                case s.Let(var, value):
                    scope.terms[var.name] = inline(value)
                    inline(var)
                case s.Index(var, given):
                    source = map_expressions(given, inline)
                    scope.terms[var.name] = self._data.term(source, scope.known, around)
                    sites.append(replace(around, statement=s.Index(var, source)))
                    inline(var)
                case s.For():
                    sites += self._loop(statement, inline, scope, around)
                case s.If(condition, inner):
                    sites += self._branch(inline(condition), inner, scope, around)
                case s.Role(name, first, warps, _, inner):
                    inside = (self.thread >= first * WARP) & (self.thread < (first + warps) * WARP)
                    sites += self._branch(inside, inner, scope, replace(around, role=name), statement)
                case s.Produce(ring, slot, expect_bytes, inner):
                    filling = scope.inner({slot.name: integer(slot.name, 0, ring.stages - 1)})
                    header = replace(statement, expect_bytes=inline(expect_bytes))
                    sites.append(replace(around, statement=header, body=self._sites(inner, filling, around)))
                case s.Acquire(ring, slot):
                    scope.terms[slot.name] = integer(slot.name, 0, ring.stages - 1)
                    sites.append(replace(around, statement=map_expressions(statement, inline)))
                case _ if isinstance(statement, s.Computation | s.Synchronisation):
                    sites.append(replace(around, statement=map_expressions(statement, inline)))
                    self._data.note(scope.known, sites[-1])
                case _:
                    assert_never(statement)
            self._data.forget(scope.known, statement.effects.body or (), around)
        return tuple(sites)

    def _branch(
        self,
        test: Expr,
        body: Sequence[s.AnyStatement],
        scope: _Scope,
        around: Site,
        role: s.Role | None = None,
    ) -> list[Site]:
        if test is FALSE:
            return []
        inside = replace(around, conditions=tuple(conjuncts(*around.conditions, test)))
        trade = [replace(inside, statement=replace(role, body=()))] if role and role.registers else []
        return [replace(around, statement=s.If(test, ()), body=(*trade, *self._sites(body, scope, inside)))]

    def _loop(self, statement: s.For, inline: Rewriter, scope: _Scope, around: Site) -> list[Site]:
        name = statement.var.name
        start, stop, step = map(inline, (statement.start, statement.stop, statement.step))
        step = maximum(step, 1)
        trips = -((start.lo - stop.hi) // step.lo)
        if trips <= 0:
            return []
        if (
            step.is_const
            and trips <= _MOST_GUARDED_TRIPS
            and not THREAD_NAMES.isdisjoint(names(start) | names(stop))
        ):
            # All threads then take the same trips, and a guard leaves out those past a thread's own end.
            var = integer(f"{name}.trip", 0, trips - 1)
            value = start + step * var
            loop, guard = Loop(var, lift(0), lift(trips), lift(1), var, (name, value)), value < stop
        else:
            var = value = integer(name, start.lo, stop.hi - 1, math.gcd(start.factor, step.factor))
            trip = integer(f"{name}.trip", 0, trips - 1)
            loop, guard = Loop(var, start, stop, step, trip, (name, var)), TRUE
        inside = replace(around, loops=(*around.loops, loop))
        scope = scope.inner({name: value})
        self._data.forget(scope.known, statement.body, inside)
        if guard is TRUE:
            inner = self._sites(statement.body, scope, inside)
        else:
            inner = tuple(self._branch(guard, statement.body, scope, inside))
        return [replace(around, statement=statement, body=inner, loop=loop)]
