"""Bounds, overflow and alignment: what is true of each access on its own."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from tileproof.constraints.evaluate import evaluate
from tileproof.constraints.expr import FALSE, Expr, all_of, any_of, lift, maximum, total, variables
from tileproof.planner.analysis.verifier.accesses import CHUNK, Access, in_bytes, swizzled
from tileproof.planner.analysis.verifier.context import Context
from tileproof.planner.analysis.verifier.report import Finding
from tileproof.planner.analysis.verifier.sites import Site
from tileproof.planner.analysis.verifier.terms import Values, index_variable
from tileproof.planner.ir.memory import SharedBuffer, Tensor, TensorMap
from tileproof.targets.dtypes import bits

_MOST_OFFSETS_SHOWN = 4
_LONGEST_BOX_SIDE = 256
_WIDTHS = {"plain": (1, 2, 4, 8, 16), "copy": (4, 8, 16)}


def check_addresses(context: Context) -> None:
    launch, ledger = context.launch, context.ledger
    for access in context.accesses:
        what = f"the statement that {access}"
        with ledger.attempt(what, "bounds", "overflow"):
            if _check_bounds(context, access):
                with ledger.attempt(what, "overflow"):
                    _check_width(context, access)
            else:
                ledger.leave_open("offsets out of bounds were not checked against their width", "overflow")
        with ledger.attempt(what, "alignment"):
            _check_alignment(context, access)
    for site, declared, value in launch.declarations:
        with ledger.attempt(f"the range of {declared.name}", "overflow"):
            _check_declared(context, site, declared, value)
    for site in launch.sites:
        with ledger.attempt("an operand's range", "bounds"):
            _check_limits(context, site)
    for buffer in launch.program.tensors:
        with ledger.attempt(f"the strides of {buffer.name}", "bounds", "ownership"):
            _check_strides(context, buffer)
    for tensor_map in launch.program.tensor_maps:
        with ledger.attempt(f"the tensor map {tensor_map.name}", "alignment"):
            _check_tensor_map(context, tensor_map)


def _multiple(value: Expr, unit: int) -> Expr:
    return (value + max(-(value.lo // unit), 0) * unit) % unit == 0


def _violation(context: Context, access: Access, goal: Expr, first: Sequence[Expr] = ()) -> Values | None:
    launch = context.launch
    least = [
        *launch.program.sizes,
        *first,
        *launch.order(access.site),
        *variables(*access.address.coords).values(),
    ]
    facts = [*launch.facts_at(access.site, access.active, goal), access.active]
    return context.prover.counterexample(facts, goal, least)


def _report(
    context: Context,
    obligation: str,
    access: Access,
    cases: Sequence[Values],
    message: str,
    repair: str | None,
) -> None:
    launch, actors = context.launch, []
    for values in cases:
        element = ", ".join(str(evaluate(coord, values)) for coord in access.address.coords)
        action = f"{access} at [{element}], byte {evaluate(access.byte, values):,}"
        actors.append(launch.actor(access.site, values, action))
    witness = launch.witness(
        cases[0],
        *actors,
        buffer=access.buffer.name,
        element=tuple(evaluate(coord, cases[0]) for coord in access.address.coords),
        offsets=tuple(evaluate(access.byte, values) for values in cases),
    )
    context.ledger.refute(Finding(obligation, message, witness, repair))


def _check_bounds(context: Context, access: Access) -> bool:
    buffer, coords = access.buffer, access.address.coords
    if access.tensor_map:  # TMA clips a box at the far edges, and a load at the near ones too
        goals = [coord >= 0 for coord in coords] if access.writes else []
        if (values := _violation(context, access, all_of(*goals))) is not None:
            _report(context, "bounds", access, [values], f"a TMA store starts before {buffer.name}", None)
        return values is None
    if access.length is not None:
        legal = (access.length >= 0) & (access.length <= access.nbytes)
        found = context.prover.counterexample(
            context.launch.facts_at(access.site, legal),
            legal,
            [*context.launch.order(access.site), *variables(*access.address.coords).values()],
        )
        if found is not None:
            message = f"a cp.async of {access.nbytes} bytes is told to read {evaluate(access.length, found)}"
            _report(context, "bounds", access, [found], message, None)
            return False
    if access.chunks is not None:
        unit = access.swizzle or 1  # a swizzle moves bytes within their aligned span
        start = maximum(access.position, 0)
        base = buffer.offset if isinstance(buffer, SharedBuffer) else 0
        end = (start + (access.nbytes + unit - 1)) // unit * unit
        fits = (access.byte >= 0) & (start // unit * unit >= base) & (end <= base + buffer.nbytes)
        if (found := _violation(context, access, fits)) is not None:
            first = evaluate(access.byte, found)
            moved = swizzled(base + first + access.chunks, access.swizzle) - base
            if first >= 0 and moved.min() >= 0 and moved.max() + CHUNK <= int(buffer.nbytes):
                context.ledger.leave_open(
                    f"{buffer.name} starts or ends inside a span of its swizzle", "bounds"
                )
                return False
            last = first + access.nbytes
            message = f"{access.kind.upper() if access.kind == 'tma' else access.kind} reaches byte {last:,}"
            _report(
                context,
                "bounds",
                access,
                [found],
                f"{message} of {buffer.name}, which has {int(buffer.nbytes):,}",
                None,
            )
        return found is None
    spans = [lift(extent) for extent in access.extents]
    if access.length is not None:
        spans[-1] = (maximum(access.length, 0) * 8 + (bits(buffer.dtype) - 1)) // bits(buffer.dtype)
    for axis, (coord, span, extent) in enumerate(zip(coords, spans, buffer.shape, strict=True)):
        if (found := _violation(context, access, (coord >= 0) & (coord + span <= extent))) is not None:
            first, size = evaluate(coord, found), evaluate(extent, found)
            index = first if first < 0 else max(first, size)
            message = f"a thread {access} at index {index:,} of axis {axis}, whose extent is {size:,}"
            bound = "is at least 0" if first < 0 else f"stays below {extent}"
            _report(
                context, "bounds", access, [found], message, f"guard the access so that this index {bound}"
            )
            return False
    return True


def _check_width(context: Context, access: Access) -> None:
    tensor, coords = access.buffer, access.address.coords
    if not isinstance(tensor, Tensor):
        return
    if access.tensor_map:
        fit = all_of(*((coord >= -(2**31)) & (coord < 2**31) for coord in coords))
        if (found := _violation(context, access, fit)) is not None:
            _report(
                context,
                "overflow",
                access,
                [found],
                f"a TMA coordinate in {tensor.name} passes 32 bits",
                None,
            )
        return
    limit = 2 ** (tensor.index_bits - 1)
    last = total((extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.strides, strict=True))
    if context.prover.holds((), last < limit):  # the access is in bounds
        return
    if (found := _violation(context, access, access.address.offset < limit, coords)) is not None:
        offset, stride = evaluate(access.address.offset, found), evaluate(tensor.strides[0], found)
        message = f"offset {offset:,} in {tensor.name} does not fit in a signed {tensor.index_bits}-bit index"
        if len(coords) > 1 and (wrapped := -(-limit // stride)) < evaluate(tensor.shape[0], found):
            message += f"; index {wrapped:,} of axis 0 is the first whose base wraps"
        _report(context, "overflow", access, [found], message, "set index_bits = 64")


def _check_alignment(context: Context, access: Access) -> None:
    buffer, unit = access.buffer, access.alignment
    if isinstance(buffer, Tensor) and buffer.align % unit:
        if (found := _violation(context, access, FALSE)) is not None:
            message = f"{buffer.name} is aligned to {buffer.align} bytes, but an access needs {unit}"
            context.refute("alignment", message, found, buffer=buffer.name)
        return
    position = in_bytes(access.address.coords[-1], buffer.dtype) if access.tensor_map else access.position
    goal = _multiple(position, unit)
    cases: list[Values] = []
    while len(cases) < (_MOST_OFFSETS_SHOWN if access.shared else 1):
        found = _violation(context, access, goal, [position] if access.shared else [])
        if found is None:
            break
        cases.append(found)
        goal |= position == evaluate(position, found)
    if not cases:
        return
    offsets = ", ".join(f"{evaluate(access.byte, values):,}" for values in cases)
    message = f"a thread {access} at an address that is not {unit:,}-byte aligned: offset {offsets}"
    repair = f"make every offset a multiple of {unit:,} bytes"
    if isinstance(buffer, SharedBuffer) and buffer.offset % unit:
        repair = f"place {buffer.name}, now at byte {buffer.offset:,}, on a multiple of {unit:,}"
    elif access.kind in _WIDTHS:
        facts = [*context.launch.facts_at(access.site), access.active]
        narrower = (size for size in _WIDTHS[access.kind][::-1] if size < unit)
        if widest := next(
            (size for size in narrower if context.prover.holds(facts, _multiple(position, size))), 0
        ):
            repair = f"access {widest} bytes at a time, or pad the rows to a multiple of {unit}"
    _report(context, "alignment", access, cases, message, repair)


def _check_declared(context: Context, site: Site, declared: Expr, value: Expr) -> None:
    """The printer picks C types by the declared range, and the builder folded expressions by it."""
    launch = context.launch
    goal = (value >= declared.lo) & (value <= declared.hi) & _multiple(value, declared.factor or 1)
    found = context.prover.counterexample(launch.facts_at(site, value), goal, launch.order(site))
    if found is not None:
        actor = launch.actor(site, found, f"has {declared.name} = {evaluate(value, found):,}")
        steps = f" in steps of {declared.factor}" if declared.factor > 1 else ""
        message = f"{declared.name} leaves its declared range, {declared.lo:,} to {declared.hi:,}{steps}"
        context.ledger.refute(Finding("overflow", message, launch.witness(found, actor)))


def _check_limits(context: Context, site: Site) -> None:
    launch = context.launch
    for limit in site.effects.limits:
        value, allowed = limit.value, limit.allowed(launch.program.cluster)
        inside = (value >= allowed.start) & (value < allowed.stop)
        found = context.prover.counterexample(launch.facts_at(site, value), inside, launch.order(site))
        if found is not None:
            actor = launch.actor(site, found, f"gives {evaluate(value, found):,}")
            message = f"{limit.what} must be from {allowed[0]} to {allowed[-1]:,}"
            context.ledger.refute(Finding("bounds", message, launch.witness(found, actor)))


def _check_strides(context: Context, buffer: Tensor) -> None:
    """Different indices must be different addresses, as the other proofs speak of indices."""
    if not any(a.writes and a.buffer.name == buffer.name for a in context.accesses):
        return
    # Mostly each axis steps over the whole of the next, in the order declared or in that of the strides.
    *outer, last = zip(buffer.strides, buffer.shape, strict=True)
    for order in (outer, sorted((axis for axis in outer if axis[1].hi > 1), key=lambda axis: -axis[0].hi)):
        pairs = pairwise([*order, last])
        if all(context.prover.holds((), step >= extent * inner) for (step, _), (inner, extent) in pairs):
            return
    first, second = (
        buffer[tuple(index_variable(f"{which}.{axis}", n.hi - 1) for axis, n in enumerate(buffer.shape))]
        for which in ("first", "second")
    )
    exist = (at < n for each in (first, second) for at, n in zip(each.coords, buffer.shape, strict=True))
    differ = any_of(*(a != b for a, b in zip(first.coords, second.coords, strict=True)))
    least = [*context.launch.program.sizes, *first.coords, *second.coords]
    if (found := context.prover.example([*exist, differ, first.offset == second.offset], least)) is not None:
        a, b, strides = (
            [evaluate(x, found) for x in xs] for xs in (first.coords, second.coords, buffer.strides)
        )
        message = f"with strides {strides}, {buffer.name}{a} and {buffer.name}{b} have the same address"
        context.refute("bounds", message, found, buffer=buffer.name, also=("ownership",))


def _check_tensor_map(context: Context, tensor_map: TensorMap) -> None:
    tensor, box = tensor_map.tensor, tensor_map.reach
    row = box[-1] * bits(tensor.dtype) // 8
    needs = {
        f"a base that is {CHUNK}-byte aligned": lift(tensor.align % CHUNK == 0),
        "extents of at most 2^32": all_of(*(extent <= 2**32 for extent in tensor.shape)),
        "strides below 2^40 bytes": all_of(
            *(in_bytes(step, tensor.dtype) < 2**40 for step in tensor.strides)
        ),
        f"strides that are multiples of {CHUNK} bytes": all_of(
            *(_multiple(in_bytes(stride, tensor.dtype), CHUNK) for stride in tensor.strides[:-1])
        ),
        f"box rows of a multiple of {CHUNK} bytes, not {row}": lift(row % CHUNK == 0),
        f"box rows within its {tensor_map.swizzle}-byte swizzle, not {row}": lift(
            row <= (tensor_map.swizzle or row)
        ),
        f"box sides from 1 to {_LONGEST_BOX_SIDE}, not {box}": lift(
            min(box) >= 1 and max(box) <= _LONGEST_BOX_SIDE
        ),
    }
    for need, goal in needs.items():
        if (found := context.prover.counterexample((), goal, context.launch.program.sizes)) is not None:
            context.refute(
                "alignment", f"the tensor map of {tensor.name} needs {need}", found, buffer=tensor.name
            )
