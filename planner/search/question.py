"""What is being planned, checked or proved: the call's arguments, read against a model."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

from tileproof.constraints.errors import InputError, misspelt, unknown_name
from tileproof.constraints.expr import TRUE, Expr, Scalar, possible_names, variables
from tileproof.constraints.formulation import Formulation
from tileproof.constraints.rule import Rule
from tileproof.planner.backends import get_lowering, get_model
from tileproof.planner.operations import Operation
from tileproof.planner.search.merge import merged_model
from tileproof.planner.search.plans.plan import Plan, make_plan
from tileproof.planner.search.requirements import (
    Condition,
    Named,
    Requirement,
    pin,
    read_expression,
    read_requirements,
    vocabulary,
)
from tileproof.targets import get_target, list_targets
from tileproof.targets.catalog import is_instruction_word, may_be_undescribed
from tileproof.targets.dtypes import canonical_dtype
from tileproof.targets.instruction import IREE_NAME
from tileproof.targets.target import Target

TargetLike: TypeAlias = str | os.PathLike[str] | Target
Targets: TypeAlias = TargetLike | Sequence[TargetLike]

MAX_TARGETS = 32


@dataclass(frozen=True)
class Asked:
    """Enough of a call to make it again."""

    op: Operation
    targets: tuple[Target, ...]
    lowering: str
    conditions: tuple[Named, ...] = ()
    """Its `where` or `assume`."""

    def __str__(self) -> str:
        return f"{self.op} on {', '.join(target.name for target in self.targets)} [{self.lowering}]"

    def to_dict(self) -> dict[str, Any]:
        names = [target.name for target in self.targets]
        return {"op": self.op.to_dict(), "targets": names, "lowering": self.lowering}


@dataclass(frozen=True, eq=False)
class Question:
    op: Operation
    targets: tuple[Target, ...]
    lowering: str
    model: Formulation
    requirements: tuple[Requirement, ...] = ()
    """In the order of the model's fields, which is the order of blame: tiles come before stages."""
    objective: Expr | None = None
    """What a plan minimises before time."""

    @staticmethod
    def of(op: Operation, target: Targets, lowering: str | None) -> Question:
        if not isinstance(op, Operation):
            raise InputError(f"expected an operation, such as a Matmul or an Attention, not {repr(op)[:100]}")
        targets = read_targets(target)
        names = sorted({get_lowering(lowering, each, op).name for each in targets})
        if len(names) > 1:
            raise InputError(
                f"these targets have different lowerings ({', '.join(names)}), whose schedules differ; "
                'plan for them apart, or name one that they share, such as lowering="triton"'
            )
        return Question(op, targets, names[0], merged_model(op, targets, names[0]))

    def requiring(self, requirements: Iterable[Requirement]) -> Question:
        requirements = self.well_spelt(requirements)
        order = {name: position for position, name in enumerate(self.model.fields)}
        distinct = {(rule.id, rule.holds): rule for rule in requirements}.values()
        ranked = sorted(distinct, key=lambda rule: max((order.get(n, -1) for n in rule.mentions), default=-1))
        return replace(self, requirements=tuple(ranked))

    def well_spelt(self, requirements: Iterable[Requirement]) -> list[Requirement]:
        """Refuses a word that is a slip, and not a real value that happens to be missing here."""
        checked = list(requirements)
        for name, word in (stray for rule in checked for stray in rule.strays):
            own = possible_names(self.model.names[name])
            if is_instruction_word(name, word) or word in self._fields_elsewhere.get(name, ()):
                continue
            if self.model.open_ended or self.op.own_lowering or misspelt(word, own):
                raise unknown_name(name, word, own)
        return checked

    def is_unmodelled(self, requirement: Requirement) -> bool:
        """Whether it sets something that a kernel may well have, but that the rules say nothing about."""
        if not self.model.open_ended or requirement.pin is None:
            return False
        name, value = requirement.pin
        if name not in self.model.fields:
            return name not in self.model.names and requirement.holds is not TRUE
        domain = self.model.fields[name].var.domain
        if value in domain or isinstance(domain, range):
            return False
        return may_be_undescribed(value) if isinstance(value, str) else value > 0

    def minimizing(self, minimize: Condition) -> Question:
        word = minimize.strip().lower() if isinstance(minimize, str) else ""
        if word == "time":
            return self
        if word.isidentifier() and word not in vocabulary(self.model):
            raise unknown_name("objective", minimize, ["time", *self.model.names])
        return replace(self, objective=read_expression(minimize, self.model, "int"))

    @cached_property
    def rules(self) -> list[Rule]:
        """What a schedule must obey besides the requirements."""
        return [rule for rule in self.model.rules if rule.kind != "preference"]

    @cached_property
    def preferences(self) -> list[Rule]:
        return [rule for rule in self.model.rules if rule.kind == "preference"]

    @cached_property
    def yielding(self) -> list[Rule]:
        """The preferences that count as pruning rules do."""
        required = variables(*(rule.holds for rule in self.requirements))
        return [rule for rule in self.preferences if rule.yields(required)]

    @property
    def subject(self) -> str:
        return str(self.asked(()))

    def asked(self, conditions: Iterable[Requirement]) -> Asked:
        named = (
            Named(rule.sentence, None if rule.id == rule.sentence else rule.id, rule.hard)
            for rule in conditions
        )
        return Asked(self.op, self.targets, self.lowering, tuple(named))

    def target_of(self, rule: Rule) -> str | None:
        """A merged model says in a rule's sentence which of the targets have it."""
        some = re.search(r"\(on ([^()]+)\)\.$", rule.sentence) if len(self.targets) > 1 else None
        return some[1] if some else None

    def plan(self, values: Mapping[str, Scalar]) -> Plan:
        return make_plan(self.op, self.targets, self.lowering, values, "feasible")

    def pins(self, given: Mapping[str, Any]) -> list[Requirement]:
        """A schedule's entries as requirements. A field of another lowering is one that cannot hold."""
        names = vocabulary(self.model)
        found: list[Requirement] = []
        for name, value in given.items():
            if name not in names and name not in self._fields_elsewhere:
                ours = re.sub("^block(_size)?_", "tile_", name).removeprefix("num_")  # as Triton names it
                if ours in names:
                    raise InputError(f"unknown schedule field {name!r}; did you mean {ours!r}?")
                raise unknown_name("schedule field", name, names)
            self._check_types_in(value)
            if name in names and isinstance(value, list | tuple | set | frozenset):
                found += read_requirements({name: value}, self.model)
            else:
                found.append(pin(name, value, names.get(name)))
        return found

    def _check_types_in(self, value: object) -> None:
        """IREE's name for an instruction states types, which ours leaves to the operation."""
        if (
            isinstance(value, str)
            and (name := IREE_NAME.fullmatch(value.strip()))
            and (tiled := self.op.tiled)
        ):
            scaled = name["operand"].lower() == "b32"
            dtype = "f32" if tiled.dtype == "tf32" else "mx" if tiled.dtype.startswith("mx") else tiled.dtype
            stated = "mx" if scaled else canonical_dtype(name["operand"]), canonical_dtype(name["acc"])
            if stated != (dtype, tiled.acc_dtype):
                raise InputError(
                    f"{value} is not an instruction for {tiled.dtype} summed in {tiled.acc_dtype}"
                )

    @cached_property
    def _fields_elsewhere(self) -> dict[str, set[str]]:
        """Each with the names that it takes."""
        found: dict[str, set[str]] = {}
        for target in {target.vendor: target for target in list_targets()}.values():
            for lowering in (None, "triton", "hardware"):
                with suppress(InputError):  # not every lowering has every operation
                    for name, item in get_model(self.op, target, lowering).fields.items():
                        found.setdefault(name, set()).update(
                            item.var.domain if item.var.sort == "name" else ()
                        )
        return found


def read_targets(target: Targets) -> tuple[Target, ...]:
    """One target or a list of them, each once."""
    given: Any = target if isinstance(target, list | tuple | set | frozenset) else [target]
    if not 1 <= len(given) <= MAX_TARGETS:
        raise InputError(f"give from 1 to {MAX_TARGETS} targets, not {len(given)}")
    found = list(dict.fromkeys(map(get_target, given)))
    names = [each.name for each in found]
    for name in names:
        if names.count(name) > 1:
            raise InputError(f"two different targets are both named {name!r}")
    return tuple(sorted(found, key=lambda each: each.name) if isinstance(given, set | frozenset) else found)
