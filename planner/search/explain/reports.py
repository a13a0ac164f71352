"""Puts figures to rules: what a broken limit needs, part by part, and what a field can be."""

from __future__ import annotations

import difflib
import re
from collections.abc import Sequence
from dataclasses import replace

from tileproof.constraints.conflicts import Core, holding, without, without_leads
from tileproof.constraints.errors import Undecided
from tileproof.constraints.evaluate import Evaluator
from tileproof.constraints.expr import Expr, Scalar, maximum
from tileproof.constraints.rule import Rule
from tileproof.constraints.space import Space, Values
from tileproof.planner.search.explain.explanation import Conflict, RuleReport, Share
from tileproof.planner.search.explain.wording import assignments
from tileproof.planner.search.question import Question
from tileproof.planner.search.requirements import Requirement, vocabulary
from tileproof.targets import instructions

_LISTED_VALUES = 8


def named(question: Question, rule: Rule) -> RuleReport:
    return RuleReport(
        rule.id, rule.kind, rule.sentence, target=question.target_of(rule), definition=rule.definition
    )


def measured(question: Question, rule: Rule, value: Evaluator) -> RuleReport:
    """The rule with its figures under one schedule, if it is a limit."""
    report = named(question, rule)
    if rule.needed is None or rule.available is None:
        return report
    model = question.model
    if model.exact is not None and not value(model.exact):
        if rule.needed is model.resources["shared_bytes"] or rule in model.guarantees:
            report = replace(report, bound="upper")
        elif rule.id == "shared_memory":
            report = replace(report, bound="lower")
    parts = tuple(
        Share(part.label, value(part.amount), _singular(part.formula.format(*map(value, part.terms))))
        for part in rule.parts
        if value(part.amount)
    )
    return replace(
        report, needed=value(rule.needed), available=value(rule.available), unit=rule.unit, parts=parts
    )


def _singular(formula: str) -> str:
    return re.sub(r"\b1 ([a-z]+)s\b", r"1 \1", formula)


def broken(question: Question, space: Space, rule: Rule, values: Values) -> RuleReport | None:
    """How the schedule breaks the rule, if it does."""
    point = space.breaking_point(values, rule.holds)
    if point is None:
        return None
    value = space.evaluator(values, point)
    sizes = {name: size for name, size in point.items() if name in space.names_in(rule.holds)}
    words = (rule.detail(value) if rule.detail else "", f"at {assignments(sizes)}" if sizes else "")
    return replace(measured(question, rule, value), detail=", ".join(filter(None, words)))


def near_miss(question: Question, space: Space, core: Core, cores: Sequence[Core]) -> Values | None:
    """The completion that comes closest to obeying the conflict's broken rule.

    It obeys everything that no conflict blames. Only if there is no such completion does it obey less.
    """
    lead = core.lead
    rules = without_leads(question.rules, cores)
    wanted = without_leads(question.requirements, cores)
    own = without(core.members, [lead])
    definitions = [rule for rule in rules if rule.definition]
    for obeyed in ([*rules, *wanted, *own], [*definitions, *wanted, *own], [*wanted, *own], own):
        conditions = holding(obeyed)
        if lead.needed is None or lead.available is None:
            values = space.least(conditions, _gap(lead.holds), holding(own))
        else:
            values = _least_excess(space, conditions, holding(own), lead.holds, lead.needed - lead.available)
        if values is not None:
            return values
    return None


def _gap(holds: Expr) -> list[Expr]:
    """For an equation, how far apart its sides are, so that its detail describes the nearest case."""
    if holds.op != "eq" or holds.args[0].sort != "int" or holds.args[1].is_const:
        return []
    left, right = holds.args
    return [maximum(left - right, right - left)]


def _least_excess(
    space: Space, conditions: Sequence[Expr], own: Sequence[Expr], holds: Expr, excess: Expr
) -> Values | None:
    while True:
        seen = len(space.points)
        values = space.least(conditions, [maximum(*space.at_points(excess))], own)
        if values is None or space.breaking_point(values, holds) not in space.points[seen:]:
            return values


def conflict_report(question: Question, space: Space, core: Core, miss: Values | None) -> Conflict:
    lead = core.lead
    if len(core.members) == 1 and isinstance(lead, Requirement) and (offer := _not_offered(question, lead)):
        return Conflict([offer, named(question, lead)])
    try:
        first = None if miss is None else broken(question, space, lead, miss)
    except Undecided:
        first = None
    reports = {rule: named(question, rule) for rule in (*core.rules, *core.requirements)}
    if first is not None and first.detail and first.needed is None and len(core.rules) > 1:
        first = replace(first, detail=f"for example, {first.detail}")  # any rule of a chain could give way
    if first is not None:
        reports = {lead: first, **{rule: report for rule, report in reports.items() if rule is not lead}}
    if len(core.members) == 1 and isinstance(lead, Requirement) and not reports[lead].detail:
        names = vocabulary(question.model)
        facts = (_extent(name, names[name]) for name in lead.mentions if not names[name].args)
        reports[lead] = replace(reports[lead], detail="; ".join(facts))
    return Conflict(reports.values(), (named(question, rule) for rule in core.background))


def _not_offered(question: Question, requirement: Requirement) -> RuleReport | None:
    """A field's domain as a rule, where it is all that a requirement conflicts with."""
    if len(requirement.mentions) != 1 or not (requirement.pin or requirement.sides):
        return None
    (name,) = requirement.mentions
    if name not in question.model.names:
        sentence = "A schedule sets only the fields that its lowering has."
        detail = f"the {question.lowering} lowering does not let a schedule choose {name}"
        return RuleReport(f"{name}_offered", "lowering", sentence, detail=detail)
    if name not in question.model.fields or name in question.op.sizes:
        return None
    var = question.model.fields[name].var
    wanted = requirement.pin[1] if requirement.pin else None
    detail = _extent(name, var, wanted)
    if name.endswith("instruction") and wanted is not None and (tiled := question.op.tiled):
        dtype = tiled.dtype
        for target in question.targets:
            if wanted not in instructions(target, dtype, tiled.acc_dtype, tensor_memory=True):
                lacks = f"{target.name} ({target.arch}) has no {wanted} for {dtype}; {detail}"
                sentence = "The GPU has the instruction, for the operands' type."
                return RuleReport(f"{name}_exists", "hardware", sentence, detail=lacks)
    sentence = f"A field takes one of the values that the {question.lowering} lowering offers."
    return RuleReport(f"{name}_offered", "lowering", sentence, detail=detail)


def _extent(name: str, var: Expr, wanted: Scalar | None = None) -> str:
    values = (var.payload,) if var.is_const else var.domain
    if len(values) == 1:
        return f"{name} is always {values[0]}"
    if isinstance(values, range):
        steps = f" in steps of {values.step}" if values.step > 1 else ""
        return f"{name} runs from {var.lo:,} to {var.hi:,}{steps}"
    if isinstance(wanted, str) and len(values) > _LISTED_VALUES:
        nearest = difflib.get_close_matches(wanted, values, n=3, cutoff=0)
        return f"the nearest values of {name} are {', '.join(map(repr, nearest))}"
    return f"{name} is one of {', '.join(map(repr, values))}"
