"""Reduces a program to what matters for ordering: a short list of operations for each class of threads.

A loop with no barrier, wait, send or TMA copy inside is folded: its accesses become one operation each, which covers
all of its trips.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal, assert_never

from tileproof.constraints.errors import Undecided
from tileproof.constraints.expr import TRUE, Expr, all_of, integer, lift, maximum, minimum, total
from tileproof.planner.analysis.verifier.accesses import Access
from tileproof.planner.analysis.verifier.concurrency.agents import Agent, Op, add_agents
from tileproof.planner.analysis.verifier.concurrency.footprints import (
    ADDRESS_SPACE,
    MOST_THREADS,
    MOST_VALUES,
    Pattern,
    clamped,
    for_any_data,
    has_own_data,
    most_cases,
)
from tileproof.planner.analysis.verifier.concurrency.registers import Touch, Words
from tileproof.planner.analysis.verifier.context import Context
from tileproof.planner.analysis.verifier.lookups import has_lookups, is_exact, with_contents
from tileproof.planner.analysis.verifier.sites import THREAD_NAMES, Loop, Site, every_site
from tileproof.planner.analysis.verifier.terms import (
    Rewriter,
    conjuncts,
    fix,
    linear,
    names,
)
from tileproof.planner.analysis.verifier.work import spend
from tileproof.planner.ir import statements as s
from tileproof.planner.ir.effects import RegisterUse, Sync

MOST_TRIPS = 1 << 40
_MOST_UNROLLED = 32
_MOST_CASES = {"coarse": 4, "fine": MOST_VALUES, "exact": math.inf}


@cache
def counter(depth: int) -> Expr:
    """The trips made so far by the loop at this depth, among those that are neither unrolled nor folded."""
    return integer(f"trip#{depth}", 0, MOST_TRIPS)


def _whole_trips(node: Expr) -> Expr:
    """`(block + blocks * trip) // blocks` is the trip, on which all the agents can be seen to agree."""
    if node.op != "div":
        return node
    (terms, rest), step = linear(node.args[0], lambda _: False), node.args[1]
    for atom, scale in terms.items():
        if scale is step and atom.op == "var" and atom.name.startswith("trip#"):
            start = total(other * by for other, by in terms.items() if other is not atom) + rest
            if start.lo >= 0 and start.hi < step.lo:
                return atom
    return node


@dataclass(frozen=True)
class _Place:
    scope: dict[str, Expr]
    rewrite: Rewriter
    depth: int = 0
    folded: tuple[Loop, ...] = ()
    guards: tuple[Expr, ...] = ()


class Script:
    """`fixed` gives sizes and blocks values.

    An "exact" script follows every guard. The others take an access to be made where its guard has too many
    cases, and a "coarse" one does the same for all guards around registers.
    """

    def __init__(
        self,
        context: Context,
        precision: Literal["coarse", "fine", "exact"],
        fixed: Mapping[str, int] | None = None,
    ) -> None:
        self.context, self.launch, self._precision, self._fixed = (
            context,
            context.launch,
            precision,
            fixed or {},
        )
        self.coarse, self.ranks = precision == "coarse", self.launch.program.cluster
        if self.launch.program.shared_bytes > ADDRESS_SPACE or self.launch.program.threads >= MOST_THREADS:
            raise Undecided("its block is far larger than any GPU's")
        self.agents: list[Agent] = []
        self.slots = self.launch.slots
        self.slots_inside = {
            site: {self.slots.index(take.slot.name) for take in every_site(site.body) if take.cursor}
            for site in self.launch.sites
        }
        self.words = Words(self.launch)
        self._patterns: dict[object, Pattern] = {}
        self._kinds = {site: self._kinds_of(site) for site in self.launch.sites}
        self._within = {
            site: set().union(*(self._kinds[x] for x in every_site([site]))) for site in self._kinds
        }
        for rank in range(self.ranks):
            self._rank = rank
            ops = self._ops(self.launch.body, self._place(_Place({}, Rewriter(lambda _: None))))
            add_agents(self.agents, self.launch, rank, ops)
        self._rank = 0
        self.facts = list(map(self._rewriter({}), self.launch.facts))

    def _kinds_of(self, site: Site) -> set[object]:
        effects = site.effects
        kinds: set[object] = {(a.kind, a.writes) for a in self.context.accesses_at[site] if a.shared}
        if effects.syncs or effects.closing or any(use.kind == "tma" for use in effects.memory):
            kinds.add("sync")
        if effects.product != "wgmma" and any(use.registers in self.words.first for use in effects.registers):
            kinds.add("touch")
        return kinds

    def _rewriter(self, scope: Mapping[str, Expr]) -> Rewriter:
        rank, cluster = self._rank, fix(self.launch.cluster, self._fixed)
        known = {**{name: lift(value) for name, value in self._fixed.items()}, **scope}

        def rule(node: Expr) -> Expr | None:
            if (found := self.launch.in_cluster(node, cluster, lift(rank))) is not None:
                return found
            if node.op == "div" and node.args[1].is_const and not names(node).isdisjoint(scope):
                return _whole_trips(rewrite.inside(node))
            if node.op == "lookup" and self._fixed and is_exact(node):
                return rewrite(with_contents(node, self._fixed))
            return known.get(node.name) if node.op == "var" else None

        rewrite = Rewriter(rule)
        return rewrite

    def _place(self, place: _Place, /, **bound: Expr) -> _Place:
        spend(20)
        scope = {**place.scope, **bound}
        return replace(place, scope=scope, rewrite=self._rewriter(scope))

    def _ops(self, body: Sequence[Site], place: _Place) -> list[Op]:
        return [op for site in body if self._within[site] for op in self._site_ops(site, place)]

    def _site_ops(self, site: Site, place: _Place) -> list[Op]:
        spend(30)
        statement = site.statement
        if site.loop:
            return self._loop_ops(site, site.loop, place)
        if isinstance(statement, s.If):
            test = place.rewrite(statement.condition)
            if test.is_const:
                return self._ops(site.body, place) if test is TRUE else []
            # Registers in flight are kept for each agent, so an exact run parts the threads that issue a wgmma.
            parts = self._precision == "exact" and ("wgmma", False) in self._within[site]
            local = {*(() if parts else THREAD_NAMES), *(loop.var.name for loop in place.folded)}
            skipped = self.coarse and self._within[site] == {"touch"}
            if "sync" in self._within[site] or (names(test).isdisjoint(local) and not skipped):
                return [Op("branch", site, place.scope, (test,), body=self._ops(site.body, place))]
            return self._ops(site.body, replace(place, guards=(*place.guards, statement.condition)))
        return list(self._statement_ops(site, place))

    def _loop_ops(self, site: Site, loop: Loop, place: _Place) -> list[Op]:
        start, stop, step = map(place.rewrite, (loop.start, loop.stop, loop.step))
        kinds = self._within[site]
        memory = [kind for kind in kinds if isinstance(kind, tuple)]
        in_any_order = len(memory) <= 1 or not any(writes for _, writes in memory)
        shallow = all(inner.loop.values for inner in every_site([site]) if inner.loop and self._within[inner])
        if "sync" not in kinds and in_any_order and shallow and not {"touch", ("wgmma", False)} <= kinds:
            return self._ops(site.body, replace(place, folded=(*place.folded, loop)))
        if not THREAD_NAMES.isdisjoint(names(start) | names(stop) | names(step)) and self._repeats_itself(
            site, loop
        ):
            return self._ops(site.body, replace(place, guards=(*place.guards, loop.start < loop.stop)))
        if start.is_const and stop.is_const and step.is_const:
            values = range(start.lo, stop.lo, step.lo)
            if not values[_MOST_UNROLLED:] or (isinstance(site.statement, s.For) and site.statement.unroll):
                trips = (self._place(place, **{loop.var.name: lift(value)}) for value in values)
                return [op for trip in trips for op in self._ops(site.body, trip)]
        if start.is_const and self.context.prover.holds(
            self.launch.facts_at(site), loop.start < loop.stop, quick=True
        ):
            stop = maximum(
                stop, start + 1
            )  # the same value, with bounds that show that there is a first trip
        value = start + step * counter(place.depth)
        inside = self._place(replace(place, depth=place.depth + 1), **{loop.var.name: value})
        return [
            Op("loop", site, inside.scope, (value < stop,), place.depth, body=self._ops(site.body, inside))
        ]

    def _repeats_itself(self, site: Site, loop: Loop) -> bool:
        """Whether every trip makes the same plain accesses and no others, so that the first stands for all."""
        inside = [inner for inner in every_site(site.body) if self._within[inner]]
        exprs = [condition for inner in inside for condition in inner.conditions]
        for access in (a for inner in inside for a in self.context.accesses_at[inner] if a.shared):
            exprs += [access.position, access.active]
        plain = self._within[site] <= {("plain", False), ("plain", True)} and not any(
            inner.loop for inner in inside
        )
        return plain and not any(loop.var.name in names(expr) for expr in exprs)

    def _statement_ops(self, site: Site, place: _Place) -> Iterator[Op]:
        effects, patterns = (
            site.effects,
            [self._pattern(a, place) for a in self.context.accesses_at[site] if a.shared],
        )
        if "touch" in self._kinds[site]:
            yield self._touch_op("touch", site, place, effects.registers)
        if effects.product == "wgmma":
            *held, _, result = effects.registers
            yield self._touch_op("wgmma", site, place, [result], held)
        if all(sync.kind not in ("signal", "send") for sync in effects.syncs):
            for pattern in patterns:
                yield Op("access", site, place.scope, tuple(map(place.rewrite, pattern.parameters)), pattern)
        for sync in effects.syncs:
            yield from self._sync_ops(site, sync, place, patterns)
        yield from self._ops(site.body, place)
        for sync in effects.closing:
            yield from self._sync_ops(site, sync, place, patterns)

    def _sync_ops(self, site: Site, sync: Sync, place: _Place, patterns: list[Pattern]) -> list[Op]:
        def op(*terms: Expr, data: Any = None) -> Op:
            given = tuple(map(place.rewrite, terms))
            return Op(sync.kind, site, place.scope, given, data, on=sync.on, count=sync.count or 0)

        match sync.kind:
            case "arrive":
                return [op(*(*sync.operands, lift(self._rank))[:3])]
            case "signal":
                (written,), (index, mask, *_) = patterns, (*sync.operands, lift(1 << self._rank))
                return [op(index, mask, *written.parameters, data=written)]
            case "send":
                (written,) = patterns
                return [op(*sync.operands, *written.parameters, data=written)]
            case "skip":  # it keeps pace with the loops that fill and take these slots, if those are loops
                count = place.rewrite(*sync.operands)
                if count.is_const and count.lo <= _MOST_UNROLLED:
                    return [replace(op(), count=count.lo)]
                more = counter(place.depth) < count
                return [Op("loop", site, place.scope, (more,), place.depth, body=[replace(op(), count=1)])]
            case "trade":  # the decreases that wait for no increase are to come first
                grows = (sync.count or 0) >= self.launch.program.entry_registers
                trade, pause = op(data=grows), Op("give_way", site, place.scope)
                return [pause, trade] if grows else [trade, pause]
            case (
                "commit" | "wait_group" | "wgmma_fence" | "proxy_fence" | "warp_barrier" | "barrier"
                | "barrier_arrive" | "cluster_barrier" | "wait" | "take_empty" | "fill" | "take_full" | "release"
            ):  # fmt: skip
                return [op(*sync.operands)]
            case _:
                assert_never(sync.kind)

    def _pattern(self, access: Access, place: _Place) -> Pattern:
        local = THREAD_NAMES | {loop.var.name for loop in place.folded}
        guards, position = conjuncts(*place.guards, access.active), access.position
        if self._precision == "exact":
            position, *guards = (self._on_given_data(expr, local) for expr in (position, *guards))
        elif has_lookups(position):
            position = for_any_data(access, local)
        guards = [clamped(guard, local) for guard in guards]
        most = _MOST_CASES[self._precision]
        followed = [guard for guard in guards if most_cases(guard, local, place.rewrite) <= most]
        certain = len(followed) == len(guards)
        key = (access, certain, *place.folded, *followed)
        if key not in self._patterns:
            room = self._room(access, local) if self._precision == "exact" else ()
            pattern = Pattern(self.launch, access, place.folded, position, all_of(*followed), certain, room)
            self._patterns[key] = pattern
        return self._patterns[key]

    def _room(self, access: Access, local: frozenset[str]) -> list[Expr]:
        """A TMA store reads only the part of its box that lands in the tensor."""
        stores = (each for each in self.context.accesses_at[access.site] if each.tensor_map and each.writes)
        return [
            self._on_given_data(maximum(minimum(extent - coord, side), 0), local)
            for store in stores
            for coord, extent, side in zip(
                store.address.coords, store.buffer.shape, store.extents, strict=True
            )
        ]

    def _on_given_data(self, expr: Expr, local: frozenset[str]) -> Expr:
        if not has_own_data(expr, local):
            return expr
        if not self._fixed:
            raise Undecided("each thread's own data decides what it touches")
        return with_contents(expr, self._fixed)

    def _touch_op(self, kind: str, site: Site, place: _Place, *used: Sequence[RegisterUse]) -> Op:
        touches = [self._touch(each, place) for each in used]
        return Op(
            kind, site, place.scope, tuple(term for each in touches for term in each.parameters), touches
        )

    def _touch(self, used: Sequence[RegisterUse], place: _Place) -> Touch:
        """A proof needs only the guards on the index, and a refutation all. A select reads even what it discards."""
        local, uses = THREAD_NAMES | {loop.var.name for loop in place.folded}, []
        for use in (use for use in used if use.registers in self.words.first):
            start = place.rewrite(use.start)
            if self._precision == "exact":
                given = (self._on_given_data(guard, local) for guard in conjuncts(*place.guards))
                guards = [place.rewrite(clamped(guard, local)) for guard in given]
            else:
                guards = [g for g in map(place.rewrite, conjuncts(*place.guards)) if names(g) <= names(start)]
            uses.append(replace(use, start=start, condition=all_of(*guards)))
        return self.words.touch(uses, place.folded)

    def forget_footprints(self) -> None:
        for pattern in self._patterns.values():
            pattern.pieces.clear()
