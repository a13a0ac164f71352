"""The writes to a global tensor, seen as tiles: a corner that is symbolic, plus offsets that are listed.

Threads and short loops give the offsets, which are few enough to check one by one. Blocks, sizes and long
loops give the corner, which `Inverse` reads back from an element's indices. Where the corner is loaded from
memory, the indices alone say nothing, but a guard such as `owner[row] == tile` names the writer.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Literal, TypeAlias

import numpy as np

from tileproof.constraints.errors import Undecided
from tileproof.constraints.expr import (
    BINARY,
    CONTENTS,
    FALSE,
    Expr,
    all_of,
    any_of,
    implies,
    lift,
    maximum,
    rebuild,
    walk,
)
from tileproof.planner.analysis.verifier.accesses import Access
from tileproof.planner.analysis.verifier.context import Context
from tileproof.planner.analysis.verifier.inverse import Inverse
from tileproof.planner.analysis.verifier.lookups import has_lookups
from tileproof.planner.analysis.verifier.sites import Loop, SymbolicLaunch
from tileproof.planner.analysis.verifier.terms import (
    MOST_INSTANCES,
    Ints,
    Rewriter,
    cases,
    conjuncts,
    fix,
    grid,
    index_variable,
    linear,
    names,
    separate,
    tabulate,
)
from tileproof.planner.analysis.verifier.work import spend

_MOST_OFFSETS = 1 << 20
_MOST_CASES = 4
_MOST_GUARDS = 256

Listed: TypeAlias = Literal["cluster", "block", "neither"]
"""Whose threads give the offsets."""


@dataclass(frozen=True, eq=False)
class Writer:
    """A write, or the part of it in which some loop variables have fixed values."""

    access: Access
    coords: tuple[Expr, ...]
    loops: tuple[Loop, ...]
    conditions: tuple[Expr, ...]


def writers(access: Access) -> list[Writer]:
    """Splits a write by the values of a short loop that selects among formulas for its indices."""
    site = access.site
    found = [
        Writer(access, access.address.coords, site.loops, tuple(conjuncts(*site.conditions, access.active)))
    ]
    selectors = {
        name for node in walk(*access.address.coords) if node.op == "select" for name in names(node.args[0])
    }
    for loop in site.loops:
        in_bounds = any(
            loop.var.name in names(b) for other in site.loops for b in (other.start, other.stop, other.step)
        )
        short = cases([loop.var.domain]) <= _MOST_CASES and not loop.needs_trip
        if loop.var.name in selectors and short and not in_bounds:
            found = [_fixed(writer, loop, value) for writer in found for value in loop.var.domain]
    return found


def _fixed(writer: Writer, loop: Loop, value: int) -> Writer:
    at = {loop.var.name: value}
    conditions = conjuncts(*(fix(condition, at) for condition in (*writer.conditions, *loop.facts)))
    others = tuple(other for other in writer.loops if other is not loop)
    return replace(
        writer,
        coords=tuple(fix(coord, at) for coord in writer.coords),
        loops=others,
        conditions=tuple(conditions),
    )


def _about_element(writer: Writer, element: Sequence[Expr]) -> Writer:
    """Restates its guards on loaded values over the element, on which all of that element's writers agree."""
    axes = [
        (*linear(coord, lambda _: False), at)
        for coord, extent, at in zip(writer.coords, writer.access.extents, element, strict=True)
        if extent == 1 and not coord.is_const
    ]

    def rule(node: Expr) -> Expr | None:
        terms, rest = linear(node, lambda _: False) if node.sort == "int" else ({}, node)
        for own, offset, at in axes:
            if terms and terms.keys() == own.keys() and all(terms[atom] is own[atom] for atom in own):
                return at + (rest - offset)
        return None

    restate = Rewriter(rule)
    conditions = (restate(item) if has_lookups(item) else item for item in writer.conditions)
    return replace(writer, conditions=tuple(conjuncts(*conditions)))


class _Runners:
    """Who runs a write: blocks and threads, or `by_cluster` clusters, whose ranks are listed like threads."""

    def __init__(self, launch: SymbolicLaunch, by_cluster: bool) -> None:
        program, self.restated = launch.program, Rewriter(lambda _: None)
        self.blocks, self.threads, self.number, self.facts = (
            launch.blocks,
            launch.threads,
            launch.thread,
            launch.facts,
        )
        if by_cluster:
            rank = index_variable("rank#", program.cluster - 1)
            self.restated = Rewriter(lambda node: launch.in_cluster(node, launch.cluster, rank))
            self.blocks, self.threads = [launch.cluster, *launch.blocks[1:]], [rank, *launch.threads]
            self.number = rank * program.threads + launch.thread
            # That the grid is whole clusters is proved with its limits.
            extents = (maximum(program.grid[0], 0) // program.cluster, *program.grid[1:])
            self.facts = conjuncts(*(at < extent for at, extent in zip(self.blocks, extents, strict=True)))
        self.names = frozenset().union(*map(names, self.threads))

    def of(self, writer: Writer) -> Writer:
        bounds = (bound for loop in writer.loops for bound in (loop.start, loop.stop, loop.step))
        if any(self.restated(bound) is not bound for bound in bounds):
            raise Undecided("its loops depend on the block")
        coords, conditions = (tuple(map(self.restated, each)) for each in (writer.coords, writer.conditions))
        return replace(writer, coords=coords, conditions=tuple(conjuncts(*conditions)))


class _Listing:
    """One writer's offsets from its corner, with one entry for each element of each listed run."""

    def __init__(self, runners: _Runners, writer: Writer, list_threads: bool) -> None:
        self.runners, self.writer = runners, writer
        self.axes = _listed_axes(runners, writer, list_threads)
        self.listed = frozenset(self.axes)
        halves = [separate(coord, self.listed) for coord in writer.coords]
        self.corner = tuple(half[0] for half in halves if half)
        self.loops = tuple(loop for loop in writer.loops if loop.var.name not in self.listed)
        self.guards = [item for item in writer.conditions if not names(item) <= self.listed]
        self._values = grid(self.axes)
        (runs,) = tabulate([all_of(*(c for c in writer.conditions if names(c) <= self.listed))], self._values)
        if (entries := int(np.count_nonzero(runs)) * math.prod(writer.access.extents)) > MOST_INSTANCES:
            raise Undecided(f"its {entries:,} offsets are too many to list")
        spend(math.prod(writer.access.extents) + entries / 5)
        within = np.array(list(product(*map(range, writer.access.extents))), np.int64)
        self._runs = np.repeat(np.flatnonzero(runs), len(within))
        starts = self.table(*(half[1] for half in halves if half))
        self.offsets = np.stack(starts, axis=1) + np.tile(within, (int(np.count_nonzero(runs)), 1))
        (self.threads,) = self.table(fix(runners.number, dict.fromkeys(runners.names - self.listed, 0)))

    def table(self, *exprs: Expr) -> list[Ints]:
        return [column[self._runs].astype(np.int64) for column in tabulate(exprs, self._values)]


def _listed_axes(runners: _Runners, writer: Writer, list_threads: bool) -> dict[str, Sequence[int]]:
    """The variables to list: those with few values that add to the indices apart from all others."""
    mentioned = frozenset().union(*map(names, (*writer.coords, *writer.conditions)))
    axes: dict[str, Sequence[int]] = {}
    if list_threads:
        axes.update({var.name: var.domain for var in runners.threads if not var.is_const})
    elected = [condition for condition in writer.conditions if names(condition) <= axes.keys()]
    count = np.count_nonzero(tabulate([all_of(*elected)], grid(axes))[0]) * math.prod(writer.access.extents)
    for loop in writer.loops[::-1]:
        wanted = loop.var.name in mentioned and (list_threads or _is_innermost(writer, loop))
        if wanted and loop.values and count * cases([loop.values]) <= _MOST_OFFSETS:
            axes[loop.var.name] = loop.values
            count *= len(loop.values)
    sums = [
        *writer.coords,
        *(side for node in walk(*writer.conditions) if _compares(node) for side in node.args),
    ]
    atoms = [names(atom) for expr in sums for atom in linear(expr, lambda node: False)[0]]
    while True:
        bounds = (b for loop in writer.loops for b in (loop.start, loop.stop, loop.step))
        tangled = frozenset().union(*(atom for atom in atoms if not atom <= set(axes)), *map(names, bounds))
        if tangled.isdisjoint(axes):
            return axes
        axes = {name: values for name, values in axes.items() if name not in tangled}


def _is_innermost(writer: Writer, loop: Loop) -> bool:
    """Whether the loop steps through neighbouring elements, as the scalar tail of a vector does."""
    return linear(writer.coords[-1], lambda node: False)[0].get(loop.var) is lift(1) and loop.step is lift(1)


def _compares(node: Expr) -> bool:
    return node.op in ("eq", "ne", "lt", "le")


class WrittenTile:
    """The writers that share a corner."""

    def __init__(self, context: Context, listings: Sequence[_Listing], element: Sequence[Expr]) -> None:
        self._listings = listings
        first, launch = listings[0], context.launch
        self.accesses = list(dict.fromkeys(listing.writer.access for listing in listings))
        offsets = np.concatenate([listing.offsets for listing in listings])
        self._least, self._shape = offsets.min(axis=0), offsets.max(axis=0) - offsets.min(axis=0) + 1
        self._cells = (offsets - self._least) @ np.cumprod([1, *self._shape[:0:-1]])[::-1]
        self._inside = [index_variable(f"offset.{axis}", int(n) - 1) for axis, n in enumerate(self._shape)]
        self.coords = [
            c + i + int(o) for c, i, o in zip(first.corner, self._inside, self._least, strict=True)
        ]
        everywhere = set.intersection(*(set(listing.guards) for listing in listings))
        listed = frozenset().union(*(listing.listed for listing in listings))
        self._common = {
            guard: None for guard in first.guards if guard in everywhere and names(guard).isdisjoint(listed)
        }
        self.facts = [
            *first.runners.facts,
            *(fact for loop in first.loops for fact in loop.facts),
            *self._common,
        ]
        equations = list(zip(self.coords, element, strict=True))
        given = launch.size_names.union(*map(names, (CONTENTS, *element)))
        self._inverse = Inverse(equations, first.loops, self.facts, given, context.prover)
        self.necessary = self._inverse.necessary

    def has_one_owner(self) -> bool:
        """True only with a proof that no two threads write the same element through this tile."""
        first = self._listings[0]
        identity = [
            *first.runners.blocks,
            *(var for var in first.runners.threads if not names(var) <= first.listed),
        ]
        owners = np.concatenate([listing.threads for listing in self._listings])
        if any(access.tensor_map for access in self.accesses):  # even one thread's TMA stores are unordered
            identity += [loop.var for listing in self._listings for loop in listing.loops]
            owners = np.arange(len(owners))
        order = np.argsort(self._cells, kind="stable")
        shared = (np.diff(self._cells[order]) == 0) & (np.diff(owners[order]) != 0)
        return not shared.any() and all(map(self._inverse.determines, (*identity, *self._inside)))

    def covered(self) -> Expr:
        """A condition on the element under which it is surely written."""
        if len(np.unique(self._cells)) < self._shape.prod():
            return FALSE
        guards: list[Expr] = []
        numbers = []
        for listing in self._listings:
            numbers.append(self._number_guards(listing, guards))
        # Offsets that have the same choice of guards are taken together, by their bounding box.
        choices = np.zeros((self._shape.prod(), len(guards)), bool)
        choices[self._cells, np.concatenate(numbers)] = True
        packed = np.ascontiguousarray(np.packbits(choices, axis=1))
        _, first, kinds = np.unique(
            packed.view(f"V{packed.shape[1]}").ravel(), return_index=True, return_inverse=True
        )
        written = []
        for kind, cell in enumerate(first):
            where = np.unravel_index(np.flatnonzero(kinds == kind), self._shape)
            box = (
                (i >= int(at.min())) & (i <= int(at.max())) for i, at in zip(self._inside, where, strict=True)
            )
            written.append(implies(all_of(*box), any_of(*(guards[n] for n in np.flatnonzero(choices[cell])))))
        real = self._inverse.complete(*written)
        return FALSE if real is FALSE else all_of(real, *map(self._inverse.value, written))

    def _number_guards(self, listing: _Listing, guards: list[Expr]) -> Ints:
        """Restates each entry's guard over the element's offset, and gives its place in `guards`."""
        guard = all_of(*(item for item in listing.guards if item not in self._common))
        tests = [node for node in _tests(guard) if not names(node).isdisjoint(listing.listed)]
        forms, columns = [], [np.zeros(len(listing.offsets), np.int64)]
        for test in tests:
            halves = separate(test.args[0] - test.args[1], listing.listed)
            if halves is None:
                raise Undecided("a guard mixes threads with blocks or sizes")
            (column,) = listing.table(halves[1])
            options = [(lift(0), column)]
            for axis, inside in enumerate(self._inside):
                beyond = listing.offsets[:, axis] - self._least[axis]
                options += [(inside, column - beyond), (-inside, column + beyond)]
            moving, column = min(options, key=lambda option: int(np.ptp(option[1])))
            forms.append(halves[0] + moving)
            columns.append(column)
        key = np.zeros_like(columns[0])
        for column in columns:
            key = np.unique(key * (np.ptp(column) + 1) + column - column.min(), return_inverse=True)[1]
        _, first, numbers = np.unique(key, return_index=True, return_inverse=True)
        if len(guards) + len(first) > _MOST_GUARDS:
            raise Undecided("its guards take too many forms")
        for entry in first:
            restated = {
                test: BINARY[test.op](form + int(column[entry]), 0)
                for test, form, column in zip(tests, forms, columns[1:], strict=True)
            }
            guards.append(_with_tests(guard, restated))
        found: Ints = numbers + len(guards) - len(first)
        return found


def _tests(condition: Expr) -> Iterator[Expr]:
    spend(1)
    if _compares(condition):
        yield condition
    else:
        for part in condition.args:
            yield from _tests(part)


def _with_tests(condition: Expr, restated: dict[Expr, Expr]) -> Expr:
    if _compares(condition):
        return restated.get(condition, condition)
    return rebuild(condition, [_with_tests(part, restated) for part in condition.args])


def tiles(
    context: Context, writes: Sequence[Access], element: Sequence[Expr], listed: Listed
) -> list[WrittenTile]:
    runners = _Runners(context.launch, listed == "cluster")
    groups: dict[object, list[_Listing]] = {}
    for writer in (writer for access in writes for writer in writers(access)):
        listing = _Listing(runners, _about_element(runners.of(writer), element), listed != "neither")
        if len(listing.offsets):
            corner = tuple(
                frozenset((id(a), c.lo) for a, c in linear(e, lambda _: False)[0].items())
                for e in listing.corner
            )
            loops = tuple(loop.key for loop in listing.loops)
            groups.setdefault((corner, loops, listing.listed & runners.names), []).append(listing)
    return [WrittenTile(context, listings, element) for listings in groups.values()]
