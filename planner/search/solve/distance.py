"""Warns where one plan for a range of sizes is far from the best plan for a single size."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from tileproof.constraints import engine
from tileproof.constraints.conflicts import holding
from tileproof.constraints.evaluate import Substitution
from tileproof.constraints.expr import total
from tileproof.constraints.outcome import Budget
from tileproof.constraints.sums import collected
from tileproof.planner.search.plans.plan import Plan
from tileproof.planner.search.plans.text import named, sample_times
from tileproof.planner.search.question import Question
from tileproof.planner.search.solve.branching import branching

_FAR = 1.25
_UNITS_PER_SIZE = 0.5
_POWERS = (16, 32, 64, 128, 256)


def with_distance(plans: Iterator[Plan], question: Question, budget: Budget) -> Iterator[Plan]:
    """It looks at the sizes that the time is a mean of, except the largest, which the search is led by."""
    if not question.op.ranges or question.objective is not None:
        yield from plans
        return
    best: dict[str, float] = {}
    for plan in plans:
        far = []
        for sizes, us in sample_times(plan)[:-1]:
            if (place := named(sizes)) not in best:
                best[place] = _best_us(question, plan, sizes, us / _FAR, budget)
            if best[place] and us > _FAR * best[place]:
                far.append(f"{us / best[place]:.1f} times as long at {place}")
        warning = f"this plan is predicted to take {' and '.join(far)} as a plan for that size; see dispatch"
        yield replace(plan, warnings=(*plan.warnings, warning)) if far else plan


def _best_us(
    question: Question, plan: Plan, sizes: Mapping[str, int], most_us: float, budget: Budget
) -> float:
    """The least time at these sizes in a quick search, or 0 if none under `most_us` was found."""
    if budget.exhausted:
        return 0
    model, at, scale = question.model, Substitution(sizes), 1000 * len(question.targets)
    rules = holding(model.rules, model.guarantees, model.pruning, question.requirements)
    time = collected(at(total(model.cost.terms.values())))
    domains = {name: item.search for name, item in model.fields.items() if item.search}
    # The other sides gain little, and are most of the search.
    for name in ("tile_m", "tile_n"):
        if set(_POWERS) < set(domains.get(name, ())):
            domains[name] = tuple(dict.fromkeys((*_POWERS, plan.schedule[name])))
    outcome = engine.solve(
        [*map(at, rules), time <= int(most_us * scale)],
        domains=domains,
        minimize=[time],
        ordered=True,
        branching=branching(model.fields),
        budget=budget.part(_UNITS_PER_SIZE),
    )
    return outcome.objective[0] / scale if outcome.found else 0
