"""Many tests need the same plan, and only some are about how it is found."""

from collections.abc import Mapping
from dataclasses import replace

from tileproof.constraints.expr import Expr
from tileproof.constraints.outcome import Budget


def _key(value):
    if isinstance(value, Mapping):
        return _key(list(value.items()))
    if isinstance(value, list | tuple):
        return tuple(map(_key, value))
    return ("expression", id(value)) if isinstance(value, Expr) else value


def remembering(solve):
    """The same question with the same budget left gets the same decision, and is charged the same."""
    known = {}

    def remembered(conditions, *, budget=None, **options):
        budget = Budget.of(budget)
        key, before = _key([conditions, options, round(budget.remaining, 6)]), budget.used
        if key in known:
            outcome, cost, _ = known[key]
            budget.spend(cost)
        else:
            outcome = solve(conditions, budget=budget, **options)
            if outcome.decided:  # holding the expressions keeps their ids from being reused
                known[key] = outcome, budget.used - before, (*conditions, *options.get("minimize", ()))
        return replace(outcome, values=dict(outcome.values))

    return remembered
