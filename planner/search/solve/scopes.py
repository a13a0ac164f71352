"""What `plan` searches: each field's usual values, widened where the user's requirements need others."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tileproof.constraints.conflicts import holding
from tileproof.constraints.errors import Undecided
from tileproof.constraints.expr import TRUE, Expr, Scalar, any_of, integer, select, total
from tileproof.constraints.outcome import Outcome
from tileproof.constraints.problem import Domains
from tileproof.constraints.space import Space, Values
from tileproof.planner.search.question import Question
from tileproof.planner.search.solve.usual import usual_values

_WITNESSES = 3
_UNITS_PER_WITNESS = 0.25
_UNITS_FOR_PREFERENCES = 0.5


@dataclass(frozen=True, eq=False)
class Scope:
    conditions: Sequence[Expr]
    domains: Domains
    witness: Values | None = None
    """A legal schedule, for when the budget runs out before the search finds one."""
    warnings: tuple[str, ...] = ()
    """Why the best of these values is not called optimal, if it is not."""


def scopes(question: Question, space: Space, pruning: Sequence[Expr]) -> Iterator[Scope]:
    """The usual scope and then, for when that holds no schedule, the nearest one that does, if any does.

    The usual values give way first, and preferences only if no schedule keeps them.
    """
    sure = holding(question.requirements, question.rules, question.model.guarantees)
    preferences = holding(rule for rule in question.preferences if rule not in question.yielding)
    usual = usual_values(question, space)
    yield Scope([*sure, *preferences], usual)

    near, kept_near = _keep_most(space, sure, preferences, usual)
    try:
        witness = near.values if near.found else space.find(sure)
        if witness is None:
            return
        flawless = space.guess([*sure, *preferences])
    except Undecided:
        yield Scope(sure, {}, near.values, ("the budget ran out",))
        return
    if flawless is not None:
        far, kept = Outcome("optimal", flawless, (0,)), preferences
    else:
        far, kept = _keep_most(space, sure, preferences, {}, _UNITS_FOR_PREFERENCES)
    if near.found and (not far.found or near.objective <= far.objective):
        yield Scope([*sure, *kept_near], usual, near.values)
        return
    witness = far.values or witness
    domains = _widened(space, [*sure, *kept], pruning, usual, witness)
    names = ", ".join(name for name in domains if domains[name] != usual[name])
    warning = f"the usual values do not fit, so a few others were tried for {names}; better ones may exist"
    yield Scope([*sure, *kept], domains, witness, (warning,))


def _keep_most(
    space: Space, rules: Sequence[Expr], wishes: Sequence[Expr], domains: Domains, units: float = math.inf
) -> tuple[Outcome, list[Expr]]:
    """A schedule under `rules`, and the wishes that it keeps. Each wish outweighs all those after it."""
    drops = [integer(f"drop {position}", 0, 1) for position in range(len(wishes))]
    guarded = [(drop == 1) | wish for drop, wish in zip(drops, wishes, strict=True)]
    loss = total(drop * 2**place for place, drop in enumerate(reversed(drops)))
    outcome = space.solve([*rules, *guarded], domains, [loss], units)
    pairs = zip(drops, wishes, strict=True)
    return outcome, [wish for drop, wish in pairs if outcome.values.get(drop.name) == 0]


def _widened(
    space: Space,
    conditions: Sequence[Expr],
    pruning: Sequence[Expr],
    usual: Mapping[str, tuple[Scalar, ...]],
    witness: Values,
) -> dict[str, tuple[Scalar, ...]]:
    """The usual values, and those of a few schedules in each case that stray from them as little as they can.

    Cost is left out of these questions about the declared domains, which is what makes them quick.
    """
    fields = {name: item.var for name, item in space.model.fields.items()}
    customs = [*(var.is_in(usual[name]) for name, var in fields.items()), *pruning]
    strays = total(select(custom, 0, 1) for custom in customs)
    schedules: list[Values] = []
    for case in space.model.cases or (TRUE,):
        asked = [*conditions, case]
        for _ in range(_WITNESSES):
            found = space.solve(asked, {}, [strays], min(_UNITS_PER_WITNESS, space.budget.remaining / 4))
            if found.found:
                schedules.append(found.values)
            if found.status != "optimal":
                break
            unusual = [name for name in fields if found.values[name] not in usual[name]]
            if not unusual:
                break
            asked.append(any_of(*(fields[name] != found.values[name] for name in unusual)))
    return {
        name: tuple(dict.fromkeys((*values, *(each[name] for each in schedules or [witness]))))
        for name, values in usual.items()
    }
