"""From an infeasible question to its explanation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TypeAlias

from tileproof.constraints.conflicts import ConflictSearch, Core, holding
from tileproof.constraints.errors import InputError, Undecided
from tileproof.constraints.expr import Expr, select, total
from tileproof.constraints.outcome import Budget
from tileproof.constraints.space import Space, Values
from tileproof.planner.search.explain import reports
from tileproof.planner.search.explain.explanation import Explanation, Repair
from tileproof.planner.search.explain.repairs import Relaxation, changes_of, nearest_relaxations
from tileproof.planner.search.plans.plan import Plan
from tileproof.planner.search.question import Question
from tileproof.planner.search.requirements import Requirement, pin, vocabulary

Planner: TypeAlias = Callable[[Question, Budget], Plan]

OUT_OF_BUDGET = "the solver's budget ran out; pass a larger budget="

_STEP_SHARE = 1 / 5
_FEW_FIELDS = 3


def frugality(question: Question) -> list[Expr]:
    """What a completion minimises: shared memory, and then warnings."""
    warnings = total(select(rule.holds, 0, 1) for rule in question.preferences)
    return [question.model.resources["shared_bytes"], warnings]


def diagnose(
    question: Question, space: Space, fastest: Planner | None = None, stated: Sequence[Requirement] = ()
) -> Explanation:
    """A repair's plan is the one that `fastest` gives, or else the completion that `check` would report.

    The requirements in `stated` are relaxed only if a change to the others cannot mend the conflict.
    """
    causes = _without_consequences(question, space)
    search = ConflictSearch(space, causes.rules, causes.requirements)
    with space.spending(_STEP_SHARE):
        cores = search.independent()
    # Repairs come before tightening, because their schedules answer most of its questions.
    hard, then = [rule for rule in question.requirements if rule.hard], () if fastest else frugality(question)
    with space.spending(_STEP_SHARE):
        relaxations = nearest_relaxations(question, space, cores, then, [*hard, *stated])
        if not relaxations and not all(rule.hard for rule in stated):
            relaxations = nearest_relaxations(question, space, cores, then, hard)
    with space.spending(_STEP_SHARE):
        cores = search.tighten(cores)
    misses = [_near_miss(causes, space, core, cores) for core in cores]
    conflicts = [reports.conflict_report(question, space, *pair) for pair in zip(cores, misses, strict=True)]
    repairs = [_repair(question, space, relaxation, cores, fastest) for relaxation in relaxations]
    notes = []
    if not all(core.requirements for core in cores):
        notes.append("no schedule can fix this; the operation, the target or the lowering must change")
    elif hard and not relaxations and space.complete:
        notes.append(f"no repair keeps {', '.join(rule.id for rule in hard)}, and require() is never relaxed")
    if not space.complete:
        notes.append(f"there may be a smaller conflict or a nearer repair: {OUT_OF_BUDGET}")
    closest = None
    with suppress(InputError):  # it may have a value that one of several targets lacks
        closest = None if misses[0] is None else question.plan(misses[0])
    return Explanation(
        question.subject, "infeasible", conflicts, repairs, tuple(notes), space.complete, closest
    )


def _without_consequences(question: Question, space: Space) -> Question:
    """Leaves out exact figures such as `shared_bytes == 229440`, if there is a conflict without them.

    Such a figure follows from many fields and clashes with any change to them, which hides the cause.
    """
    causes = [
        rule
        for rule in question.requirements
        if not (rule.pin and len(space.names_in(rule.holds)) > _FEW_FIELDS)
    ]
    if len(causes) < len(question.requirements):
        with suppress(Undecided), space.spending(_STEP_SHARE):
            if space.find(holding(question.rules, causes)) is None:
                return question.requiring(causes)
    return question


def conflicts_only(question: Question, space: Space) -> Explanation:
    search = ConflictSearch(space, question.rules, question.requirements)
    cores = search.tighten(search.independent())
    conflicts = [
        reports.conflict_report(question, space, c, _near_miss(question, space, c, cores)) for c in cores
    ]
    return Explanation(question.subject, "infeasible", conflicts, complete=space.complete)


def _near_miss(question: Question, space: Space, core: Core, cores: Sequence[Core]) -> Values | None:
    try:
        with space.spending(_STEP_SHARE):
            return reports.near_miss(question, space, core, cores)
    except Undecided:
        space.complete = False
        return None


def _repair(
    question: Question, space: Space, relaxation: Relaxation, cores: Sequence[Core], fastest: Planner | None
) -> Repair:
    changes, names = changes_of(question, space, relaxation), vocabulary(question.model)
    kept: list[Requirement] = [rule for rule in question.requirements if rule not in relaxation.dropped]
    kept += [pin(name, value, names[name]) for name, value in changes.items() if value is not None]
    try:
        with space.spending(_STEP_SHARE):
            if fastest:
                found = fastest(replace(question, objective=None).requiring(kept), space.budget)
            else:
                conditions = holding(question.rules, question.model.guarantees, kept)
                found = question.plan(space.tidy(relaxation.values, conditions, frugality(question)))
    except Undecided:
        found = question.plan(relaxation.values)
    limits = [
        core.lead for core in cores if core.lead.needed is not None and core.lead not in relaxation.dropped
    ]
    value = space.evaluator(found.schedule)
    figures = (reports.measured(question, rule, value) for rule in limits)
    breaks = tuple(dict.fromkeys(rule.id for rule in question.preferences if not value(rule.holds)))
    relaxes = tuple(rule.id for rule in relaxation.dropped)
    return Repair(
        changes, relaxes, found, tuple(rule for rule in figures if rule.needed and rule.unit), breaks
    )
