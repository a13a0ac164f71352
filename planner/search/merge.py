"""One model for several targets: a schedule is legal in it when it is legal on each."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

from tileproof.constraints.evaluate import Substitution
from tileproof.constraints.expr import (
    Expr,
    all_of,
    choice,
    integer,
    maximum,
    minimum,
    select,
    table,
    total,
)
from tileproof.constraints.formulation import Cost, Field, Formulation, Region
from tileproof.constraints.rule import Rule
from tileproof.planner.backends import get_model
from tileproof.planner.operations import Operation
from tileproof.targets.target import Target


def merged_model(op: Operation, targets: tuple[Target, ...], lowering: str | None = None) -> Formulation:
    """Each resource is the worst over the targets, and each cost term their sum.

    A rule that differs between targets appears once for each, under one id, with the targets in its sentence.
    """
    return _merged(targets, tuple(get_model(op, target, lowering) for target in targets))


@lru_cache(maxsize=4)
def _merged(targets: tuple[Target, ...], each: tuple[Formulation, ...]) -> Formulation:
    models = {target.name: model for target, model in zip(targets, each, strict=True)}
    first, *others = models.values()
    if not others:
        return first
    fields = {
        name: _merge_field([model.fields[name] for model in models.values() if name in model.fields])
        for name in dict.fromkeys(name for model in models.values() for name in model.fields)
    }
    folds: dict[str, Substitution] = {}
    rules: dict[str, list[Rule]] = {}
    for name, model in models.items():
        own = {key: item.var for key, item in model.fields.items() if item.var is not fields[key].var}
        folds[name] = Substitution({key: _clamp(fields[key].var, var) for key, var in own.items()})
        rules[name] = [_offered(fields[key].var, var) for key, var in own.items()]
        rules[name] += [rule.map(folds[name]) for rule in model.rules]
    pairs = [(models[name], folds[name]) for name in models]
    on_first = folds[targets[0].name]

    def worst(name: str, quantities: Sequence[Expr]) -> Expr:
        if quantities[0].sort != "int":
            return quantities[0]
        return minimum(*quantities) if name == "blocks_per_sm" else maximum(*quantities)

    def build_cost() -> Cost:
        terms = _by_name((model.cost.terms, fold) for model, fold in pairs)
        return Cost({name: total(each) for name, each in terms.items()})

    resources = _by_name((model.resources, fold) for model, fold in pairs)
    derived = _by_name((model.derived, fold) for model, fold in pairs)
    for name in targets[0].facts:  # where the targets differ in one, no single number stands for it
        if len(set(derived.get(name, ()))) > 1:
            del derived[name]
    guarantees = {
        name: [rule.map(folds[name]) for rule in model.guarantees] for name, model in models.items()
    }
    pruning = {name: [rule.map(folds[name]) for rule in model.pruning] for name, model in models.items()}
    return Formulation(
        first.sizes,
        fields,
        {name: worst(name, each) for name, each in resources.items()},
        _merge_rules(rules),
        build_cost,
        regions=tuple(Region(r.name, on_first(r.offset), on_first(r.size)) for r in first.regions),
        derived={name: worst(name, each) for name, each in derived.items()},
        guarantees=_merge_rules(guarantees),
        exact=all_of(*(fold(model.exact) for model, fold in pairs if model.exact is not None)),
        notes=tuple(dict.fromkeys(note for model in models.values() for note in model.notes)),
        open_ended=first.open_ended,
        cases=tuple(map(on_first, first.cases)),
        pruning=_merge_rules(pruning),
    )


def _by_name(groups: Iterable[tuple[Mapping[str, Expr], Substitution]]) -> dict[str, list[Expr]]:
    found: dict[str, list[Expr]] = {}
    for expressions, fold in groups:
        for name, expr in expressions.items():
            found.setdefault(name, []).append(fold(expr))
    return found


def _merge_field(fields: Sequence[Field]) -> Field:
    """Takes every value that any target does, so that a rule can say which target lacks it."""
    variables = [field.var for field in fields]
    var = variables[0]
    if any(other is not var for other in variables):
        if any(isinstance(each.domain, range) for each in variables):
            lo, hi = min(each.lo for each in variables), max(each.hi for each in variables)
            var = integer(var.name, lo, hi, math.gcd(*(each.factor for each in variables)))
        else:
            var = choice(var.name, (value for each in variables for value in each.domain))
    search = tuple(dict.fromkeys(value for field in fields for value in field.search))
    return Field(var, search, fields[0].meaning, any(field.shapes_kernel for field in fields))


def _is_in(shared: Expr, own: Expr) -> Expr:
    if isinstance(own.domain, range):
        return (shared >= own.lo) & (shared <= own.hi) & (maximum(shared - own.lo, 0) % own.factor == 0)
    return shared.is_in(own.domain)


def _clamp(shared: Expr, own: Expr) -> Expr:
    """The shared variable wherever it has one of a target's own values, and never anything else."""
    if isinstance(own.domain, range) and isinstance(shared.domain, range):
        return select(_is_in(shared, own), minimum(maximum(shared, own.lo), own.hi), own.lo)
    return table(shared, {value: value if value in own.domain else own.domain[0] for value in shared.domain})


def _offered(shared: Expr, own: Expr) -> Rule:
    return Rule(
        f"{own.name}_offered",
        "hardware",
        f"The schedule's {own.name} is one that the target has.",
        _is_in(shared, own),
        detail=lambda value: f"there is no {own.name} {value(shared)}",
    )


def _merge_rules(by_target: Mapping[str, Sequence[Rule]]) -> tuple[Rule, ...]:
    holders: dict[tuple[str, Expr], tuple[Rule, list[str]]] = {}
    for name, rules in by_target.items():
        for rule in rules:
            holders.setdefault((rule.id, rule.holds), (rule, []))[1].append(name)
    return tuple(
        rule
        if len(names) == len(by_target)
        else replace(rule, sentence=f"{rule.sentence.removesuffix('.')} (on {', '.join(names)}).")
        for rule, names in holders.values()
    )
