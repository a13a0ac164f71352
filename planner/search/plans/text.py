"""A plan in words."""

from collections.abc import Iterable, Iterator, Mapping

from tileproof.constraints.evaluate import evaluate
from tileproof.constraints.expr import total
from tileproof.constraints.figures import sample_sizes
from tileproof.planner.backends.planned import Planned
from tileproof.planner.search.merge import merged_model
from tileproof.targets import list_targets
from tileproof.targets.target import Target

_WIDTH = 100
_INDENT = 13
_MAIN = (
    "tile_m", "tile_n", "tile_k", "tile_q", "tile_kv", "stages", "warps",
    "instruction", "qk_instruction", "pv_instruction",
)  # fmt: skip
_MAIN_ABOVE_ONE = ("cluster_m", "cluster_n", "cluster_k", "split_k", "tile_heads", "split_kv")
_CONFIRMED = {
    "evaluated": "figures evaluated from the schedule; not compiled or run",
    "solved": "solved, and Z3 agrees that every rule holds; not compiled or run",
    "proved_optimal": "solved, and Z3 agrees that nothing searched is cheaper; not compiled or run",
}


def describe(plan: Planned) -> Iterator[str]:
    """The lines under the headline."""
    used = plan.resources
    fields = {name: f"{name}={value}" for name, value in plan.schedule.items() if value != "auto"}
    yield from _row("schedule", [fields.pop(name) for name in _main_fields(plan) if name in fields], "")
    terms = [f"{name} {time:,.1f}" for name, time in plan.cost_terms.items() if time]
    times = [f"{us:,.1f} at {named(sizes)}" for sizes, us in sample_times(plan)] if plan.op.ranges else []
    mean = [f"the mean of {times[0]}", *times[1:]] if len(times) > 1 else []
    yield from _row("predicted", [f"{plan.predicted_us:,.1f} us", *mean], ",")
    yield from _row("", terms if len(terms) > 1 else [], ",")
    limit = min(target.limits.shared_per_block for target in plan.targets)
    buffers = [f"{region.name} {region.size:,}" for region in plan.regions]
    yield from _row("shared", [f"{used.shared_bytes:,} of {limit:,} bytes"], "")
    yield from _row("", buffers, ",")
    launch = [
        f"grid {' x '.join(map(str, used.grid))}",
        f"{used.threads} threads",
        f"at most {used.registers} registers each",
        f"{used.blocks_per_sm} block{'s' * (used.blocks_per_sm != 1)} per SM",
    ]
    yield from _row("launch", launch, ",")
    if used.workspace_bytes:
        yield from _row("workspace", [f"{used.workspace_bytes:,} bytes"], "")
    yield from _row("confirmed", [_CONFIRMED[plan.confirmed]], "")
    yield from _row("details", fields.values(), "")
    yield from notes(plan)
    yield from (f"warning: {warning}" for warning in plan.warnings)


def _main_fields(plan: Planned) -> list[str]:
    """What people quote of a schedule, and any field that the user declared. The rest is printed last."""
    names = [name for name in _MAIN if name in plan.schedule]
    names += [name for name in _MAIN_ABOVE_ONE if plan.schedule.get(name, 1) != 1]
    return list(dict.fromkeys([*(plan.op.own_names if plan.op.own_lowering else ()), *names]))


def sample_times(plan: Planned) -> list[tuple[dict[str, int], float]]:
    """The sizes that the predicted time is the mean over, smallest first, each with its own microseconds."""
    model = merged_model(plan.op, plan.targets, plan.lowering)
    time, scale = total(model.cost.terms.values()), 1000 * len(plan.targets)
    return [
        (sizes, evaluate(time, {**plan.schedule, **sizes}) / scale) for sizes in sample_sizes(model)[::-1]
    ]


def named(sizes: Mapping[str, int]) -> str:
    return " ".join(f"{name}={value}" for name, value in sizes.items())


def notes(plan: Planned) -> Iterator[str]:
    if plan.op.own_lowering:
        yield "note: the predicted time is the model's own cost, read as nanoseconds"
    elif names := [target.name for target in plan.targets if target.calibration is None]:
        yield f"note: the cost model is uncalibrated for {', '.join(names)}, so the time is a rough estimate"
    yield from (f"note: {note}" for note in altered_targets(plan))


def altered_targets(plan: Planned) -> Iterator[str]:
    """A plan carries its own record of each GPU, which may have been edited or have gone out of date."""

    def facts(target: Target) -> dict[str, object]:
        return {"arch": target.arch, "features": sorted(target.features), **dict(target.limits)}

    known = {target.name: facts(target) for target in list_targets()}
    for target in plan.targets:
        own = facts(target)
        if changed := [name for name, value in known.get(target.name, own).items() if own[name] != value]:
            yield f"this plan's {target.name} differs from the built-in one in {', '.join(changed)}"


def _row(label: str, items: Iterable[str], separator: str) -> Iterator[str]:
    """Wraps between items, never inside one."""
    line = ""
    for item in items:
        if line and _INDENT + len(line) + len(item) + 2 > _WIDTH:
            yield f"  {label}".ljust(_INDENT) + line + separator
            label = line = ""
        line += f"{separator} {item}" if line else item
    if line:
        yield f"  {label}".ljust(_INDENT) + line
