"""Global memory: one owner for each element, no races, full coverage, and no read before a write."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import combinations, combinations_with_replacement, product

import numpy as np

from tileproof.constraints.errors import Undecided
from tileproof.constraints.evaluate import evaluate
from tileproof.constraints.expr import FALSE, TRUE, Expr, all_of, any_of, integer, variables
from tileproof.planner.analysis.verifier.accesses import Access
from tileproof.planner.analysis.verifier.context import Context
from tileproof.planner.analysis.verifier.lookups import with_contents
from tileproof.planner.analysis.verifier.prover import GUESSED
from tileproof.planner.analysis.verifier.report import Finding
from tileproof.planner.analysis.verifier.terms import (
    MOST_INSTANCES,
    Rewriter,
    Values,
    cases,
    fix,
    grid,
    index_variable,
    names,
    tabulate,
)
from tileproof.planner.analysis.verifier.tiling import Listed, WrittenTile, tiles
from tileproof.planner.analysis.verifier.work import spend
from tileproof.planner.ir.memory import Tensor

_GUESSES = 6


def check_tensors(contexts: Sequence[Context], declared: Sequence[Tensor]) -> None:
    by_name: dict[str, list[Tensor]] = {}
    used = (access.buffer for context in contexts for access in context.accesses)
    for tensor in (*declared, *used):
        if isinstance(tensor, Tensor):
            by_name.setdefault(tensor.name, []).append(tensor)
    for first, *others in by_name.values():
        if all(_same_layout(first, other) for other in others):
            _History(first).check(contexts)
        else:
            note = f"{first.name} is declared with different shapes or types"
            contexts[0].ledger.leave_open(note, "coverage", "ownership", "initialisation", "races", "bounds")


def _same_layout(a: Tensor, b: Tensor) -> bool:
    return (a.dtype, *map(id, (*a.shape, *a.strides))) == (b.dtype, *map(id, (*b.shape, *b.strides)))


def _orders_threads(context: Context) -> bool:
    return any(sync.awaits_others for site in context.launch.sites for sync in site.effects.syncs)


def _stores(access: Access) -> bool:
    return access.writes and access.kind != "atomic"


def _runs(context: Context, access: Access) -> list[Expr]:
    return [*context.launch.facts_at(access.site, access.active, *access.address.coords), access.active]


def _follows_a_slot(context: Context, access: Access) -> bool:
    """Such an access is not made for every value of its variables, as the ring picks the slot."""
    return any(
        not names(e).isdisjoint(context.launch.slots)
        for e in (*_runs(context, access), *access.address.coords)
    )


def _touches(access: Access, element: Sequence[Expr]) -> Expr:
    spans = zip(access.address.coords, access.extents, element, strict=True)
    return all_of(
        *(
            at == start if extent == 1 else (start <= at) & (at < start + extent)
            for start, extent, at in spans
        )
    )


def _second_run(context: Context, differing: frozenset[str] | None = None) -> Rewriter:
    """Renames variables for another run with the same sizes; or only the `differing` ones."""

    def rename(node: Expr) -> Expr | None:
        if (
            node.op != "var"
            or node.name in context.launch.size_names
            or node.name.startswith("element.")
            or node.name in names(GUESSED)
        ):
            return None
        if differing is not None and node.name not in differing:
            return None
        return integer(f"{node.name}'", node.lo, node.hi, node.factor or 1)

    return Rewriter(rename)


class _History:
    """One tensor, followed through the programs in order."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.element = [index_variable(f"element.{axis}", n.hi - 1) for axis, n in enumerate(tensor.shape)]
        self.exists = [at < extent for at, extent in zip(self.element, tensor.shape, strict=True)]
        self.sizes = list(variables(*tensor.shape).values())
        self.writes: list[tuple[Context, Access]] = []
        self._suspects: list[Expr] = []
        self.written = TRUE if tensor.role == "input" else FALSE
        """Holds only of elements that the programs so far have written."""

    def check(self, contexts: Sequence[Context]) -> None:
        name, ledger = self.tensor.name, contexts[0].ledger
        is_read = any(a.buffer.name == name and not _stores(a) for each in contexts for a in each.accesses)
        if self.tensor.partial and not is_read:
            self.written = TRUE  # nothing asks
        for context in contexts:
            mine = [access for access in context.accesses if not access.shared and access.buffer.name == name]
            atomics, reads = [a for a in mine if a.kind == "atomic"], [a for a in mine if not a.writes]
            writes = [access for access in mine if _stores(access)]
            for read in (*reads, *atomics) if self.written is not TRUE else ():
                with ledger.attempt(f"reads of {name}", "initialisation"):
                    self._check_read(context, read, writes)
            self.writes += [(context, access) for access in writes]
            owned = not writes or self._add_writes(context, writes)
            with ledger.attempt(f"accesses to {name}", "ownership", "races"):
                pairs = [] if owned else list(combinations_with_replacement(writes, 2))
                others = (r for r in (*reads, *atomics) if not any(_rereads(context, r, w) for w in writes))
                pairs += (*product(writes, others), *product(atomics, reads))
                any(self._find_conflict(context, *pair) for pair in pairs)
                for write, copy in product((*writes, *atomics), (r for r in reads if r.kind == "copy")):
                    self._check_source_is_kept(context, copy, write)
        if self.tensor.role == "output" and self.tensor.partial:
            ledger.waive(
                f"{name} is declared partial, so some of its elements may stay unwritten", "coverage"
            )
        elif self.tensor.role == "output" and self.written is not TRUE:
            with ledger.attempt(f"whether all of {name} is written", "coverage"):
                self._check_coverage(contexts[-1])

    def _add_writes(self, context: Context, writes: Sequence[Access]) -> bool:
        """Extends `written`, and tells whether one owner for each element was proved on the way."""
        owned, before = False, self.written
        if any(_follows_a_slot(context, access) for access in writes):
            return False
        # Blocks that send each other results may divide a tile among them in any way.
        sends = any(access.kind == "send" for access in context.accesses)
        ways: tuple[Listed, ...] = ("cluster", "block", "neither") if sends else ("block", "neither")
        for listed in ways:
            if owned and self.written is TRUE:
                break
            try:
                found = tiles(context, writes, self.element, listed)
                owned = owned or (
                    all(tile.has_one_owner() for tile in found)
                    and all(_apart(context, *pair, self.element) for pair in combinations(found, 2))
                )
                if self.written is not TRUE:
                    covered = any_of(
                        before, *(context.prover.reduced(self.exists, t.covered()) for t in found)
                    )
                    self.written = (
                        TRUE if context.prover.holds(self.exists, covered) else self.written | covered
                    )
            except Undecided:
                continue  # the exact queries that follow decide what this could not
        if self.written is not TRUE and self._listed_in_full():
            self.written = TRUE
        return owned

    def _listed_in_full(self) -> bool:
        """For a small tensor of fixed shape, lists every write."""
        shape = [extent.hi for extent in self.tensor.shape]
        if math.prod(shape) > MOST_INSTANCES or any(context.launch.size_names for context, _ in self.writes):
            return False
        seen = np.zeros(shape, bool)
        for context, access in (write for write in self.writes if not _follows_a_slot(*write)):
            exprs = [all_of(*_runs(context, access)), *access.address.coords]
            for loop in access.site.loops[::-1]:
                counted = Rewriter.by_name({loop.var.name: loop.counted})
                exprs = list(map(counted, exprs))
            axes = {name: var.domain for name, var in variables(*exprs).items()}
            if cases(axes.values()) * math.prod(access.extents) > 4 * MOST_INSTANCES:
                continue
            try:
                runs, *coords = tabulate(exprs, grid(axes))
            except Undecided:
                continue
            starts = np.stack(coords, axis=1)[runs].astype(np.int64)
            for within in product(*map(range, access.extents)):
                spend(20 + len(starts) / 20)
                at = starts + within
                seen[tuple(at[((at >= 0) & (at < shape)).all(axis=1)].T)] = True
        self._suspects = [
            all_of(*(at == int(i) for at, i in zip(self.element, index, strict=True)))
            for index in np.argwhere(~seen)[:1]
        ]
        return bool(seen.all())

    def _is_unwritten(self, values: Values, writes: Sequence[tuple[Context, Access]]) -> bool:
        at = {name: values[name] for name in variables(*self.element, *self.sizes)}
        for context, access in writes:
            fixed = {
                **{size.name: values.get(size.name, size.lo) for size in context.launch.program.sizes},
                **at,
            }
            conditions = (*_runs(context, access), _touches(access, self.element))
            if (
                context.prover.example([fix(with_contents(each, values), fixed) for each in conditions])
                is not None
            ):
                return False
        return True

    def _unwritten(
        self, context: Context, facts: list[Expr], writes: Sequence[tuple[Context, Access]]
    ) -> Values | None:
        """An element, among those that `facts` allow, that none of `writes` touches."""
        sizes = variables(
            *self.sizes, *(size for writer, _ in writes for size in writer.launch.program.sizes)
        )
        key, goal = [*sizes.values(), *self.element], self.written
        for least in self._orders(list(sizes.values())):
            values = context.prover.counterexample([*facts, *self.exists], goal, least)
            if values is None or self._is_unwritten(values, writes):
                return values
            goal |= all_of(*(var == evaluate(var, values) for var in key))
        raise Undecided("the indices of the writes are not of a form that can be inverted")

    def _orders(self, sizes: list[Expr]) -> Iterator[list[Expr]]:
        for guess in range(_GUESSES):
            sign = -1 if guess % 2 else 1
            yield [
                *(size * (-1 if guess % 4 == 3 else 1) for size in sizes),
                *(at * sign for at in self.element),
            ]

    def _check_coverage(self, context: Context) -> None:
        values = None
        with suppress(Undecided):
            values = self._unwritten(context, self._suspects, self.writes) if self._suspects else None
        values = self._unwritten(context, [], self.writes) if values is None else values
        if values is not None:
            element = tuple(evaluate(at, values) for at in self.element)
            writer = self.writes[-1][0] if self.writes else context
            message = f"no thread writes {self.tensor.name}{list(element)}"
            writer.refute("coverage", message, values, buffer=self.tensor.name, element=element)

    def _reaches(self, context: Context, access: Access) -> list[Expr]:
        """That a thread makes the access, and that it touches the element."""
        return [*_runs(context, access), _touches(access, self.element)]

    def _check_read(self, context: Context, read: Access, writes: Sequence[Access]) -> None:
        place = context.accesses.index
        earlier = [write for write in writes if place(write) < place(read)]
        if any(_rereads(context, read, write) for write in earlier if write.kind == "plain"):
            return
        # A later statement can only come first on an earlier trip of a loop that the two share.
        first_trips = [loop.var == loop.start for loop in read.site.loops]
        later = [write for write in writes if write not in earlier]
        facts = self._reaches(context, read)
        if context.prover.holds([*facts, *self.exists], self.written):
            return
        others = [*self.writes, *((context, write) for write in earlier)]
        values = self._unwritten(context, [*facts, *(first_trips if later else ())], others)
        handed = (self._may_hand_over(context, write, facts) for write in later)
        if values is None or (_orders_threads(context) and any(handed)):
            raise Undecided("they may rely on a write by another thread or on an earlier trip")
        values = {
            **{name: var.lo for name, var in variables(*context.launch.order(read.site)).items()},
            **values,
        }
        element = tuple(evaluate(at, values) for at in self.element)
        actor = context.launch.actor(read.site, values, f"{read} at {list(element)}")
        witness = context.launch.witness(values, actor, buffer=self.tensor.name, element=element)
        message = f"{self.tensor.name}{list(element)} is read before it is written"
        context.ledger.refute(Finding("initialisation", message, witness))

    def _may_hand_over(self, context: Context, write: Access, reading: Sequence[Expr]) -> bool:
        """Whether a thread other than the reader can write the element, which a barrier may then put first."""
        second = _second_run(context)
        theirs = map(second, self._reaches(context, write))
        distinct = any_of(*(var != second(var) for var in (*context.launch.blocks, *context.launch.threads)))
        return context.prover.example([*reading, *theirs, distinct, *self.exists]) is not None

    def _check_source_is_kept(self, context: Context, copy: Access, write: Access) -> None:
        """A cp.async reads until it is waited for, so even its own thread's write can race with it."""
        second = _second_run(context)
        theirs = map(second, self._reaches(context, write))
        both = [*self._reaches(context, copy), *theirs, *self.exists]
        if not _is_awaited(context, copy, write) and context.prover.example(both) is not None:
            note = f"a thread may overwrite {self.tensor.name} while a cp.async still reads it"
            context.ledger.leave_open(note, "races")

    def _find_conflict(self, context: Context, write: Access, other: Access) -> bool:
        launch = context.launch
        axes = [var for var in launch.threads if not var.is_const]
        # The plainest witness is two threads that differ along one axis, so those are tried first.
        for axis in (*(axes[::-1] if other is write else ()), None):
            second = _second_run(context, None if axis is None else names(axis))
            identity = [*launch.blocks, *launch.threads]
            if write.tensor_map and other is write:
                identity += [loop.var for loop in write.site.loops]
            distinct = any_of(*(var != second(var) for var in identity))
            if other is not write and (write.tensor_map or other.tensor_map):
                distinct = TRUE
            mine, theirs = (self._reaches(context, a) for a in (write, other))
            both = [*mine, *map(second, theirs), *self.exists, distinct]
            least = [
                *launch.program.sizes,
                *self.element,
                *launch.order(write.site),
                *map(second, launch.order(other.site)),
            ]
            values = context.prover.example(both, least)
            if values is None:
                continue
            far = any_of(
                *(
                    second(var) != var
                    for var in (launch.blocks[0] // launch.program.cluster, *launch.blocks[1:])
                )
            )
            unordered = axis is not None or not _orders_threads(context)
            if not unordered and (apart := context.prover.example([*both, far], least)) is not None:
                values, unordered = apart, True
            if not unordered:
                note = f"barriers may order two threads' accesses to {self.tensor.name}, but that is not followed"
                context.ledger.leave_open(note, "races")
            if unordered or _stores(other):
                self._report_conflict(context, write, other, values, second, axis, unordered)
                return True
        return False

    def _report_conflict(
        self,
        context: Context,
        write: Access,
        other: Access,
        values: Values,
        second: Rewriter,
        axis: Expr | None,
        unordered: bool,
    ) -> None:
        launch, name = context.launch, self.tensor.name
        theirs = {
            key: evaluate(second(var), values) for key, var in variables(*launch.order(other.site)).items()
        }
        element = tuple(evaluate(at, values) for at in self.element)
        actors = (
            launch.actor(a.site, at, f"{a} at {list(element)}")
            for a, at in ((write, values), (other, theirs))
        )
        witness = launch.witness(values, *actors, buffer=name, element=element)
        if not _stores(other):
            mine, verb = (
                "updates" if a.kind == "atomic" else "writes" if a.writes else "reads" for a in (other, write)
            )
            message = f"one thread {mine} {name}{list(element)} while another {verb} it"
            context.ledger.refute(Finding("races", message, witness))
            return
        used = frozenset().union(*map(names, (*write.address.coords, *_runs(context, write))))
        unbound = [var for var in launch.threads if not names(var) <= used] if axis is not None else []
        message, repair = f"two writes reach {name}{list(element)}", None
        if unbound:
            owners = math.prod(var.hi + 1 for var in unbound)
            listed = " and ".join(var.name for var in unbound)
            message = f"{owners} threads write each element of {name}, such as {name}{list(element)}"
            message += f": the store ignores {listed}"
            loops = [
                loop.shown[0]
                for loop in write.site.loops
                if any(loop.var.name in names(c) for c in write.address.coords)
            ]
            bind = f"bind loop {' or '.join(loops)} to {listed}, or " if loops else ""
            repair = f"{bind}guard the store on {' and '.join(f'{var.name} == 0' for var in unbound)}"
        if not any(a.buffer.name == name and not a.writes for a in context.accesses):
            message += "; that is redundant if the values agree, and a race if not"
        context.ledger.refute(
            Finding("races" if unordered else "ownership", message, witness, repair), "ownership"
        )


def _apart(context: Context, a: WrittenTile, b: WrittenTile, element: Sequence[Expr]) -> bool:
    if context.prover.holds((), ~all_of(*a.necessary, *b.necessary), quick=True):
        return True
    second = _second_run(context)
    axes = zip(a.coords, b.coords, element, strict=True)
    meet = all_of(*((mine == at) & (second(theirs) == at) for mine, theirs, at in axes))
    return context.prover.holds([*a.facts, *map(second, b.facts)], ~meet)


def _rereads(context: Context, read: Access, write: Access) -> bool:
    """Whether a thread that makes the read also makes the write, to the same elements."""
    spend(10)
    if (
        read.kind not in ("plain", "atomic")
        or write.kind != "plain"
        or read.nbytes > write.nbytes
        or _follows_a_slot(context, write)
    ):
        return False
    # Each loop around the write alone is paired with one around the read alone that has the same bounds.
    free = [loop for loop in read.site.loops if loop not in write.site.loops]
    paired: dict[str, Expr] = {}
    for loop in (loop for loop in write.site.loops if loop not in read.site.loops):
        bounds = tuple(map(id, map(Rewriter.by_name(paired), (loop.start, loop.stop, loop.step))))
        alike = [other for other in free if other.key[1:] == bounds]
        if not alike:
            return False
        match = next((other for other in alike if other.var is loop.var), alike[0])
        free.remove(match)
        paired[loop.var.name] = match.var
    as_read = Rewriter.by_name(paired)
    return all(
        a is as_read(b) for a, b in zip(read.address.coords, write.address.coords, strict=True)
    ) and context.prover.holds(_runs(context, read), as_read(all_of(*write.site.conditions, write.active)))


def _is_awaited(context: Context, copy: Access, write: Access) -> bool:
    """Whether a thread always commits its cp.async and waits for every group before it comes to the write."""
    sites, committed = context.launch.sites, False
    for site in sites[sites.index(copy.site) : sites.index(write.site)]:
        if set(site.loops) <= set(copy.site.loops) and set(site.conditions) <= set(copy.site.conditions):
            for sync in (sync for sync in site.effects.syncs if sync.on == "copy"):
                committed |= sync.kind == "commit"
                if committed and sync.kind == "wait_group" and not sync.count:
                    return True
    return False
