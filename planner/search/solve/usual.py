"""The values that `plan` tries first: each field's `search`, and those that the requirements call for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from tileproof.constraints.expr import Expr, Scalar, all_of, variables
from tileproof.constraints.problem import conjuncts, narrow
from tileproof.constraints.space import Space
from tileproof.planner.search.question import Question

_NEAREST = 8
_FEW = 16


def usual_values(question: Question, space: Space) -> dict[str, tuple[Scalar, ...]]:
    """A requirement that leaves a field some of its `search` adds nothing, unless it lists other values."""
    fields = question.model.fields
    usual = {name: item.search for name, item in fields.items()}

    def add(name: str, values: Sequence[Scalar]) -> None:
        usual[name] = tuple(dict.fromkeys((*usual[name], *values)))

    parts = conjuncts(
        all_of(*(each for rule in question.requirements for each in space.at_points(rule.holds)))
    )
    direct = [part for part in parts if len(variables(part)) == 1]
    for var, value in (pair for condition in direct for pair in _listed(condition)):
        add(var.name, [value])
    allowed = narrow(direct)
    for name, values in allowed.domains.items() if allowed else ():
        if not any(value in values for value in usual[name]):
            add(name, _nearest(values, usual[name]))
    added = {name: usual[name][len(item.search) :] for name, item in fields.items()}
    unusual = [fields[name].var.is_in(values) for name, values in added.items() if values]
    # Where the instruction places the threads, a block's shape costs nothing. So a narrow block may have more rows.
    if "threads_x" in variables(*parts) and usual.get("threads_y") == (1,):
        counts = [int(count) for count in fields["threads_x"].search]
        add(
            "threads_y",
            sorted({count // width for count in counts for width in counts if count % width == 0}),
        )
    if not unusual:
        return usual

    # An unusual tile is best with the unusual warp tiles and instructions that divide it. They show as the
    # fields that the rules cut down to a few values for it. Other requirements have no say in
    # this, so that pinning a usual value never adds to the search.
    rules = [each for rule in question.rules for each in space.at_points(rule.holds)]
    before, after = narrow(rules), narrow([*unusual, *rules])
    if before and after:
        for name, values in after.domains.items():
            if len(values) < len(before.domains.get(name, ())):
                add(name, _between(values, fields[name].search))
    return usual


def _listed(condition: Expr) -> Iterator[tuple[Expr, Scalar]]:
    """The values that `field == 96` or `field in (96, 128)` names."""
    for each in condition.args if condition.op == "or" else (condition,):
        if each.op == "eq" and each.args[0].op == "var" and each.args[1].is_const:
            var, value = each.args[0], each.args[1].payload
            if value in var.domain:
                yield var, value


def _nearest(values: Sequence[Any], search: Sequence[Any]) -> Sequence[Scalar]:
    if not search or isinstance(values[0], str):
        return values[: 2 * _FEW]
    ends = {*values[:_NEAREST], *values[-_NEAREST:]}
    return sorted(ends, key=lambda value: (min(abs(value - usual) for usual in search), value))[:_NEAREST]


def _between(values: Sequence[Any], search: Sequence[Any]) -> Sequence[Scalar]:
    """Those of `values` within the span of `search`, if they are few."""
    if len(values) > _FEW and search and not isinstance(values[0], str):
        least, most = min(search), max(search)
        values = list(islice((value for value in values if least <= value <= most), _FEW + 1))
    return values if len(values) <= _FEW else ()
