"""The nearest repairs: change as few of the user's requirements as possible, by as little as possible.

Only requirements are ever candidates, so no repair relaxes the hardware, the lowering or a hard rule.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tileproof.constraints.conflicts import Core, holding, without
from tileproof.constraints.errors import Undecided
from tileproof.constraints.expr import Expr, Scalar, any_of, lift, maximum, minimum, select, table, total
from tileproof.constraints.rule import Rule
from tileproof.constraints.space import Space, Values
from tileproof.planner.search.question import Question
from tileproof.planner.search.requirements import Requirement, vocabulary

MAX_REPAIRS = 3

_SCALE = 256  # distances of several requirements are added in 256ths of the wanted value


@dataclass(frozen=True, eq=False)
class Relaxation:
    """A legal schedule that breaks only these requirements."""

    dropped: tuple[Requirement, ...]
    values: Values


def nearest_relaxations(
    question: Question, space: Space, cores: Sequence[Core], then: Sequence[Expr], keep: Sequence[Rule]
) -> list[Relaxation]:
    """Best first, and none drops one of `keep`, or all that an earlier one drops. Ties are least in `then`."""
    model = replace(question.model, rules=(*question.model.rules, *keep))
    question = replace(question, model=model).requiring(r for r in question.requirements if r not in keep)
    cores = [replace(core, requirements=tuple(without(core.requirements, keep))) for core in cores]
    found: list[Relaxation] = []
    if not all(core.requirements for core in cores):
        return found
    try:
        # The least blamed come first, and the sort keeps them first among equals.
        for requirement in reversed(question.requirements):
            if all(requirement in core.requirements for core in cores):
                found += _drop(question, space, cores, [requirement], then)
        found.sort(key=lambda relaxation: _ratio(space, relaxation))
        while len(found) < MAX_REPAIRS and (several := _fewest_to_drop(question, space, cores, found)):
            found += _drop(question, space, cores, several, then)
    except Undecided:
        space.complete = False
    return found[:MAX_REPAIRS]


def changes_of(question: Question, space: Space, relaxation: Relaxation) -> dict[str, Scalar | None]:
    names, value = vocabulary(question.model), space.evaluator(relaxation.values)
    unchanged = {rule.pin[0] for rule in question.requirements if rule.pin and rule not in relaxation.dropped}
    mentioned = [name for rule in relaxation.dropped for name in rule.mentions if name not in unchanged]
    mentioned = [name for name in mentioned if name not in question.model.sizes] or mentioned
    return {
        name: value(names[name]) if name in names else None
        for name in mentioned
        if name not in names
        or (names[name].sort != "bool" and space.names_in(names[name]).isdisjoint(space.ranging))
    }


def _drop(
    question: Question,
    space: Space,
    cores: Sequence[Core],
    dropped: Sequence[Requirement],
    then: Sequence[Expr],
) -> list[Relaxation]:
    """The nearest schedule that keeps every other requirement, if there is one."""
    conditions = holding(question.rules, question.model.guarantees, without(question.requirements, dropped))
    usual = [rule.holds | tile for rule in dropped for tile in _usual_tiles(question, rule)]
    nearness = _nearness(question, dropped) if dropped[1:] else [_distance(question, dropped[0])]
    members = holding(without((rule for core in cores for rule in core.members), dropped))
    for extra in (usual, []) if usual else ([],):
        values = space.least([*conditions, *extra], [*nearness, *then], None if then else [*members, *extra])
        if values is not None:
            return [Relaxation(_broken(space, dropped, values), values)]
    return []


def _fewest_to_drop(
    question: Question, space: Space, cores: Sequence[Core], earlier: Sequence[Relaxation]
) -> tuple[Requirement, ...]:
    alone = {relaxation.dropped[0] for relaxation in earlier if len(relaxation.dropped) == 1}
    if any(alone.issuperset(core.requirements) for core in cores):
        return ()
    wanted = question.requirements
    conditions = holding(question.rules, question.model.guarantees)
    conditions += [any_of(*holding(relaxation.dropped)) for relaxation in earlier]
    conditions += [any_of(*(~rule.holds for rule in core.requirements)) for core in cores]
    given = {rule.pin[0]: rule.pin[1:] for rule in wanted if rule.pin}
    values = space.among_searched(conditions, _nearness(question, wanted), also=given)
    if values is None and not earlier:
        values = space.least(conditions, _nearness(question, wanted)[:1])
    return () if values is None else _broken(space, wanted, values)


def _broken(space: Space, requirements: Sequence[Requirement], values: Values) -> tuple[Requirement, ...]:
    return tuple(rule for rule in requirements if space.breaking_point(values, rule.holds) is not None)


def _nearness(question: Question, requirements: Sequence[Requirement]) -> list[Expr]:
    """How many of them are broken, and by how much in all."""
    return [
        total(select(rule.holds, 0, 1) for rule in requirements),
        total(_distance(question, rule) * max(_SCALE // _wanted_size(rule), 1) for rule in requirements),
    ]


def _usual_tiles(question: Question, requirement: Requirement) -> list[Expr]:
    """A tile of 112 may be the nearest that fits, but a searched size or a power of two is better advice."""
    fields = (question.model.fields.get(name) for name in requirement.mentions if "tile" in name)
    return [
        item.var.is_in({*item.search, *(2**bit for bit in range(item.var.hi.bit_length()))})
        for item in fields
        if item is not None and item.var.sort == "int" and len(item.search) < len(item.var.domain)
    ]


def _distance(question: Question, requirement: Requirement) -> Expr:
    """How far the requirement is from holding. A name is as far as it is down the order of the search."""
    sides = requirement.sides
    item = question.model.fields.get(requirement.pin[0]) if requirement.pin else None
    if item is not None and item.var.sort == "name":
        ranks = {name: rank for rank, name in enumerate(dict.fromkeys((*item.search, *item.var.domain)), 1)}
        return select(requirement.holds, 0, table(item.var, ranks))
    if sides is None:
        return _distance_of_parts(requirement.holds)
    if sides.left.sort != "int" or sides.symbol == "!=":
        return lift(0)
    left, right = sides.left, sides.right
    if sides.symbol == "==":
        subject, goal = (right, left) if left.is_const else (left, right)
        goal = lift(min(max(goal.lo, subject.lo - 1), subject.hi + 1)) if goal.is_const else goal
        return maximum((subject - goal) * 2, (goal - subject) * 2 - 1, 0)  # a tie goes to the smaller value
    return maximum(left - right if "<" in sides.symbol else right - left, 0) * 2


def _distance_of_parts(holds: Expr) -> Expr:
    """For comparisons joined by `and` or `or`: each broken one counts once, and then by its share."""
    if holds.op in ("and", "or"):
        parts = [_distance_of_parts(part) for part in holds.args]
        return total(parts) if holds.op == "and" else minimum(*parts)
    broken = select(holds, 0, _SCALE)
    if holds.op not in ("eq", "le", "lt") or holds.args[0].sort != "int":
        return broken
    left, right = holds.args
    size = max([1, *(abs(side.lo) for side in holds.args if side.is_const)])
    gap = select(holds, 0, maximum(left - right, right - left, 0))
    return broken + gap * max(_SCALE // size, 1)


def _wanted_size(requirement: Requirement) -> int:
    sides = requirement.sides
    if sides is None or sides.left.sort != "int":
        return _SCALE // 8
    bounds = (sides.left, sides.right)
    return max([1, *(abs(bound.lo) for bound in bounds if bound.is_const)])


def _ratio(space: Space, relaxation: Relaxation) -> float:
    """The factor by which the requirement is missed, so that 4 to 3 stages is nearer than 128 to 64 rows."""
    sides = relaxation.dropped[0].sides
    if sides is None or sides.left.sort != "int" or sides.symbol == "!=":
        return 2.0
    small, large = sorted(map(space.evaluator(relaxation.values), (sides.left, sides.right)))
    return float(large / small) if small > 0 else 2.0
