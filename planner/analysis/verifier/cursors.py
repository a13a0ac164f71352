"""Which slot a ring gives a thread: the number of slots that the thread took before, modulo the stages."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, TypeAlias

from tileproof.constraints.expr import FALSE, TRUE, Expr, ceil_div, lift, maximum, select, total
from tileproof.planner.analysis.verifier.prover import GUESSED
from tileproof.planner.analysis.verifier.terms import fix, names
from tileproof.planner.ir import statements as s

if TYPE_CHECKING:
    from tileproof.planner.analysis.verifier.sites import Site

Cursor: TypeAlias = tuple[object, str]
"""A ring, and whether its empty or its full slots are taken."""

_MOST_TRIPS_SUMMED = 16


def slot_facts(body: Sequence[Site], cursor: Cursor, slots: frozenset[str]) -> Iterator[tuple[Site, Expr]]:
    """Each site that takes a slot, and what is true of that slot. Where the count is lost, it is `GUESSED`."""

    def taken(site: Site) -> Expr | None:
        """How many slots one run of the site takes."""
        if isinstance(site.statement, s.Skip) and cursor == (site.statement.ring, "take_full"):
            return site.statement.count if names(site.statement.count).isdisjoint(slots) else None
        inside = taken_by(site.body)
        if inside is None or inside is lift(0) or site.cursor == cursor:
            return None if inside is None else inside + int(site.cursor == cursor)
        if isinstance(site.statement, s.If):
            inside = select(site.statement.condition, inside, 0)
        elif (loop := site.loop) and loop.var.name not in names(inside):
            inside *= ceil_div(maximum(loop.stop - loop.start, 0), loop.step)
        elif loop and loop.values is not None and len(loop.values) <= _MOST_TRIPS_SUMMED:
            inside = total(fix(inside, {loop.var.name: value}) for value in loop.values)
        elif loop:
            return None
        return inside if names(inside).isdisjoint(slots) else None

    def taken_by(sites: Sequence[Site]) -> Expr | None:
        counts = list(map(taken, sites))
        known = [count for count in counts if count is not None]
        return total(known) if len(known) == len(counts) else None

    def follow(sites: Sequence[Site], before: Expr, sure: Expr) -> Iterator[tuple[Site, Expr]]:
        """`before` counts the slots taken so far, wherever `sure` holds."""
        for site in sites:
            if site.cursor == cursor:
                real = site.slot == before % (site.slot.hi + 1)
                yield site, (sure & real) | (~sure & GUESSED)
            if loop := site.loop:
                each, trip = taken_by(site.body), maximum(loop.var - loop.start, 0) // loop.step
                if each is None or loop.var.name in names(each):
                    yield from follow(site.body, before, sure & (trip == 0))
                else:
                    yield from follow(site.body, before + trip * each, sure)
            else:
                yield from follow(site.body, before, sure)
            count = taken(site)
            before, sure = (before, FALSE) if count is None else (before + count, sure)

    return follow(body, lift(0), TRUE)
