"""The bytes of shared memory that an access touches, thread by thread, and which accesses clash."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tileproof.constraints.errors import Undecided
from tileproof.constraints.expr import BINARY, Expr, integer, maximum, minimum, total, variables, walk
from tileproof.planner.analysis.verifier.accesses import CHUNK, Access, swizzled
from tileproof.planner.analysis.verifier.lookups import has_lookups
from tileproof.planner.analysis.verifier.sites import THREAD_NAMES, Loop, SymbolicLaunch
from tileproof.planner.analysis.verifier.terms import (
    MOST_INSTANCES,
    Ints,
    Rewriter,
    Values,
    grid,
    linear,
    names,
    parts_over,
    separate,
    tabulate,
)
from tileproof.planner.analysis.verifier.work import spend
from tileproof.planner.ir.memory import Address
from tileproof.planner.ir.program import WARP
from tileproof.targets.dtypes import itemsize

Words: TypeAlias = NDArray[np.int32]

THREAD = "thread#"
"""The key of a thread's number, among the values of loops."""
_DATA = "data#"
MOST_THREADS = _NOBODY = 1 << 14
MOST_VALUES = 300
"""How many values of one term a proof will follow separately."""
ADDRESS_SPACE = 1 << 20
"""Shared addresses outside it are the bounds proof's to report."""


def clamped(guard: Expr, local: frozenset[str]) -> Expr:
    """The same guard, with what all threads share cut down to the values that make a difference."""

    def rule(node: Expr) -> Expr | None:
        if node.op not in ("eq", "ne", "lt", "le") or names(node) <= local or names(node).isdisjoint(local):
            return None
        halves = separate(node.args[0] - node.args[1], local)
        if halves is None:
            return node
        shared, own = halves
        compared: Expr = BINARY[node.op](minimum(maximum(shared, -own.hi - 1), 1 - own.lo) + own, 0)
        return compared

    return Rewriter(rule)(guard)


def _with_short_remainders(position: Expr, local: frozenset[str]) -> Expr:
    """Takes the remainder of the part that all threads share first, as in `(32 * block + thread) % 32`."""

    def rule(node: Expr) -> Expr | None:
        if (
            node.op != "mod"
            or not node.args[1].is_const
            or names(node) <= local
            or names(node).isdisjoint(local)
        ):
            return None
        halves = separate(node.args[0], local)
        if halves is None or min(half.lo for half in halves) < 0:
            return None
        return (halves[0] % node.args[1] + halves[1]) % node.args[1]

    return Rewriter(rule)(position)


def has_own_data(expr: Expr, local: frozenset[str]) -> bool:
    """Whether it depends on data that threads load each for themselves, which no list of cases holds."""
    nodes = walk(expr) if has_lookups(expr) else ()
    return any(node.op == "lookup" and not names(node).isdisjoint(local) for node in nodes)


def _values(expr: Expr) -> int:
    return (expr.hi - expr.lo) // (expr.factor or 1) + 1


def most_cases(guard: Expr, local: frozenset[str], rewrite: Callable[[Expr], Expr]) -> float:
    """The most values of any part of a guard that all threads share."""
    parts = map(rewrite, parts_over(guard, names(guard) - local))
    return math.inf if has_own_data(guard, local) else max(map(_values, parts), default=1)


def for_any_data(access: Access, local: frozenset[str]) -> Expr:
    """The position with a variable for each loaded term that cannot be followed, to be listed like a loop's."""
    address, coords, numbers = access.address, [], itertools.count()

    def anything(lo: int, hi: int, factor: int) -> Expr:
        return integer(f"{_DATA}{next(numbers)}", lo, max(hi, lo + factor - 1), factor)

    for coord, extent in zip(address.coords, address.buffer.shape, strict=True):
        terms, rest = linear(coord, lambda node: not has_lookups(node))
        wild = [term for term in terms if has_own_data(term, local) or _values(term) > MOST_VALUES]
        # The bounds proof keeps an index inside its axis, but a box or an operand only inside its buffer.
        if math.prod(map(_values, wild)) > extent.hi and access.chunks is None:
            coord = anything(max(coord.lo, 0), min(coord.hi, extent.hi - 1), coord.factor or 1)
        elif wild:
            stand_ins = {term: anything(term.lo, term.hi, term.factor or 1) for term in wild}
            coord = rest + total(stand_ins.get(term, term) * scale for term, scale in terms.items())
        coords.append(coord)
    return replace(access, address=Address(address.buffer, tuple(coords))).position


def parameterised(exprs: Sequence[Expr], local: frozenset[str]) -> tuple[tuple[Expr, ...], tuple[Expr, ...]]:
    """The parts that all threads share, and the expressions with `parameter.0` and so on in their places."""
    parameters = tuple(
        dict.fromkeys(part for expr in exprs for part in parts_over(expr, names(expr) - local))
    )
    stand_ins: dict[Expr, Expr] = {}
    for number, part in enumerate(parameters):
        var = integer(f"parameter.{number}", part.lo, part.hi)
        stand_ins[part] = var == 1 if part.sort == "bool" else var
    return parameters, tuple(map(Rewriter(stand_ins.get), exprs))


def named_parameters(values: Sequence[int]) -> dict[str, int]:
    return {f"parameter.{number}": int(value) for number, value in enumerate(values)}


class Pattern:
    """An access over all threads and over the trips of some loops, as a function of a few `parameters`."""

    def __init__(
        self,
        launch: SymbolicLaunch,
        access: Access,
        folded: Sequence[Loop],
        position: Expr,
        guard: Expr,
        certain: bool,
        room: Sequence[Expr] = (),
    ) -> None:
        """`room` is how much of a TMA store's box lies inside its tensor, along each axis."""
        self.launch, self.access = launch, access
        data = {name: var.domain for name, var in variables(position).items() if name.startswith(_DATA)}
        self.certain = certain and not data
        """False if a guard or an index was left open, so that some of the bytes may not be touched."""
        local = THREAD_NAMES | {loop.var.name for loop in folded} | data.keys()
        exprs = (_with_short_remainders(position, local), guard, *room)
        self.parameters, self._exprs = parameterised(exprs, local)
        used = frozenset().union(*map(names, exprs))
        # An asynchronous write clashes even with itself on another trip.
        listed = [loop for loop in folded if loop.var.name in used or access.kind == "copy"]
        self.axes = {loop.var.name: loop.values or () for loop in listed} | data
        self.axes[THREAD] = range(launch.program.threads)
        self.pieces: dict[tuple[int, ...], Footprint] = {}

    def footprint(self, parameters: tuple[int, ...]) -> Footprint:
        if parameters not in self.pieces:
            self.pieces[parameters] = self._footprint(parameters)
        return self.pieces[parameters]

    def _footprint(self, parameters: Sequence[int]) -> Footprint:
        access, values = self.access, grid(self.axes)
        given = named_parameters(parameters)
        position, runs, *room = tabulate(
            self._exprs, values | self.launch.thread_values(values[THREAD]) | given
        )
        run = np.flatnonzero(runs).astype(np.int32)
        run = run[run % self.launch.program.threads % WARP == 0] if access.kind == "wgmma" else run
        starts: NDArray[Any] = np.clip(position[run], -2 * ADDRESS_SPACE, 2 * ADDRESS_SPACE).astype(np.int32)
        width, offsets = access.nbytes, access.chunks
        if offsets is not None:
            box, width = access.use.tensor_map, CHUNK
            clipped = box and any((left[run] < side).any() for left, side in zip(room, box.box, strict=False))
            if box and clipped:
                width = itemsize(box.tensor.dtype)
                offsets = np.arange(0, access.nbytes, width)
            if len(run) * len(offsets) > MOST_INSTANCES:
                raise Undecided(f"{len(run):,} boxes or operands at once are too many to list")
            starts = swizzled(starts[:, None] + offsets, access.swizzle)
            if box and clipped:
                for left, at in zip(room, np.unravel_index(offsets // width, box.box), strict=True):
                    starts = np.where(at < left[run, None], starts, -1)
        run, starts = np.repeat(run, starts.size // max(len(run), 1)), starts.ravel()
        spend(30 + len(starts) / 30)
        inside = (starts >= 0) & (starts < ADDRESS_SPACE)
        return Footprint(self, starts[inside].astype(np.int32), run[inside], width)


@dataclass(eq=False)
class Footprint:
    """Pieces of `width` bytes, each with the run of the pattern that touches it."""

    pattern: Pattern
    starts: Words
    runs: Words
    width: int
    _first: int = 0
    _least: NDArray[np.int16] = field(init=False, default_factory=lambda: np.zeros(0, np.int16))
    _greatest: NDArray[np.int16] = field(init=False)
    """From the byte `_first` on, the least and the greatest thread that touches each."""

    @property
    def nbytes(self) -> int:
        """The memory that it takes, with its threads and the key under which it is found."""
        return 5 * self.starts.nbytes

    @property
    def by_warps(self) -> bool:
        return self.pattern.access.kind == "wgmma"

    @cached_property
    def threads(self) -> Words:
        return self.runs % self.pattern.launch.program.threads

    def of(self, threads: Ints) -> Footprint:
        """The part that these threads touch. A wgmma's reads belong to every lane of its warps."""
        spend(20 + len(self.starts) / 100)
        member = np.zeros(self.pattern.launch.program.threads, bool)
        member[threads // WARP * WARP if self.by_warps else threads] = True
        kept = member[self.threads]
        return Footprint(self.pattern, self.starts[kept], self.runs[kept], self.width)

    @cached_property
    def mask(self) -> int:
        """One bit for each byte."""
        if not len(self.starts):
            return 0
        base = int(self.starts.min())
        unit = int(np.gcd.reduce(self.starts - base, initial=self.width))
        touched = np.zeros((int(self.starts.max()) - base + self.width) // unit, bool)
        touched[((self.starts - base) // unit)[:, None] + np.arange(self.width // unit)] = True
        return (
            int.from_bytes(np.packbits(np.repeat(touched, unit), bitorder="little").tobytes(), "little")
            << base
        )

    def list_owners(self) -> int:
        """Finds who touches each byte, once. Gives the memory that this call took."""
        if len(self._least):
            return 0
        self._first = int(self.starts.min())
        size = int(self.starts.max()) - self._first + self.width
        spend(50 + (len(self.starts) + size * self.width / 20) / 50)
        least, greatest = np.full(size, _NOBODY, np.int16), np.full(size, -1, np.int16)
        threads = self.threads.astype(np.int16)
        np.minimum.at(least, self.starts - self._first, threads)
        np.maximum.at(greatest, self.starts - self._first, threads + (WARP - 1) * self.by_warps)
        self._least, self._greatest = least.copy(), greatest.copy()
        for byte in range(1, self.width):
            np.minimum(self._least[byte:], least[:-byte], out=self._least[byte:])
            np.maximum(self._greatest[byte:], greatest[:-byte], out=self._greatest[byte:])
        return 2 * least.nbytes

    def crossing(self, other: Footprint, group: int) -> int | None:
        """A byte that the two touch from different groups of `group` threads, if there is one."""
        self.list_owners()
        other.list_owners()
        spend(20 + min(len(self._least), len(other._least)) / 200)
        base, least, greatest = self._first, self._least, self._greatest
        other_base, other_least, other_greatest = other._first, other._least, other._greatest
        first, end = max(base, other_base), min(base + len(least), other_base + len(other_least))
        mine, theirs = (
            slice(first - base, max(end, first) - base),
            slice(first - other_base, max(end, first) - other_base),
        )
        both = (greatest[mine] >= 0) & (other_greatest[theirs] >= 0)
        low, high = (
            np.minimum(least[mine], other_least[theirs]),
            np.maximum(greatest[mine], other_greatest[theirs]),
        )
        found = np.flatnonzero(both & (low // group != high // group))
        return first + int(found[0]) if found.size else None

    def self_clash(self) -> int | None:
        """A byte that two threads write here, or that one writes twice asynchronously."""
        access = self.pattern.access
        if (
            not access.writes
            or access.kind == "atomic"
            or self.mask.bit_count() == len(self.starts) * self.width
        ):
            return None
        if access.kind in ("plain", "matrix"):
            return self.crossing(self, 1)
        ordered = np.sort(self.starts)
        return int(ordered[1:][np.diff(ordered) < self.width][0])

    def touching(self, byte: int) -> list[Values]:
        """The thread and the folded loops' values of some runs that touch a byte.

        They are the first two, and the first of another thread and of another warp.
        """
        axes, found = self.pattern.axes, []
        runs = self.runs[(self.starts <= byte) & (byte < self.starts + self.width)]
        threads = runs % self.pattern.launch.program.threads
        others = (np.argmax(threads // group != threads[0] // group) for group in (1, WARP))
        for run in runs[sorted({0, min(1, len(runs) - 1), *map(int, others)})]:
            at = np.unravel_index(run, [len(values) for values in axes.values()])
            found.append(
                {name: values[index] for (name, values), index in zip(axes.items(), at, strict=True)}
            )
        return found


def lowest_bit(mask: int) -> int:
    return (mask & -mask).bit_length() - 1
