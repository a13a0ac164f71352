"""Minimal conflicts among rules and requirements.

A problem has many minimal conflicts, and most of them blame bystanders. The search prefers a conflict with
one rule to a chain of rules, and of the requirements it keeps those that come first.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tileproof.constraints.errors import Undecided
from tileproof.constraints.evaluate import Substitution
from tileproof.constraints.expr import FALSE, Expr
from tileproof.constraints.problem import narrow, variable
from tileproof.constraints.rule import Rule
from tileproof.constraints.space import Space, Values

MAX_CONFLICTS = 8


@dataclass(frozen=True, eq=False)
class Core:
    """Its members cannot all hold, and without any one of them the rest can."""

    rules: tuple[Rule, ...]
    requirements: tuple[Rule, ...]
    background: tuple[Rule, ...] = ()
    """Rules that take part but carry no blame."""

    @property
    def members(self) -> tuple[Rule, ...]:
        return (*self.rules, *self.requirements, *self.background)

    @property
    def lead(self) -> Rule:
        """The member to report as broken: a limit if there is one, and the user's own before a chain's."""
        alone = self.rules if len(self.rules) == 1 else ()
        limits = (rule for rule in (*alone, *self.requirements, *self.rules) if rule.needed is not None)
        return next(limits, self.rules[0] if self.rules else self.requirements[-1])


def holding(*groups: Iterable[Rule]) -> list[Expr]:
    return [rule.holds for group in groups for rule in group]


def without(rules: Iterable[Rule], dropped: Iterable[Rule]) -> list[Rule]:
    gone = set(dropped)
    return [rule for rule in rules if rule not in gone]


def without_leads(rules: Iterable[Rule], cores: Iterable[Core]) -> list[Rule]:
    """Leaves out each conflict's broken rule, and the rules that would only say the same again."""
    leads = [core.lead for core in cores]
    echoes = {name for lead in leads for name in lead.implied_by}
    return [rule for rule in without(rules, leads) if rule.id not in echoes or rule.kind == "requirement"]


class ConflictSearch:
    """`independent` is for a problem that is known to be infeasible. `requirements` come most blameworthy first."""

    def __init__(self, space: Space, rules: Sequence[Rule], requirements: Sequence[Rule]) -> None:
        self.space, self.rules, self.requirements = space, list(rules), list(requirements)

    def independent(self) -> list[Core]:
        """Conflicts that each break a different rule."""
        cores: list[Core] = []
        try:
            self._collect(cores)
        except Undecided:
            self.space.complete = False
        blamed = () if self.requirements else tuple(self.rules)
        return cores or [Core(blamed, tuple(self.requirements), tuple(without(self.rules, blamed)))]

    def _collect(self, cores: list[Core]) -> None:
        active = list(self.requirements)
        while len(cores) < MAX_CONFLICTS and self._find(active) is None:
            # The one that names the most goes last and so takes the blame: a resource before its fields.
            members = sorted(self._shrink(active, []), key=lambda rule: len(self.space.names_in(rule.holds)))
            cores.append(Core((), tuple(members)))
            active.remove(cores[-1].lead)
        for rule in self._evidently_broken(active):
            if len(cores) < MAX_CONFLICTS and rule in without_leads(self.rules, cores):
                cores.append(self._core([rule], active))
        while len(cores) < MAX_CONFLICTS:
            live = without_leads(self.rules, cores)
            if cores and self._find(live, active) is not None:
                return
            unmended = [known for known in cores if set(known.requirements) <= set(active)]
            culprits = self._one_culprit(live, active)
            core = None
            if culprits or not (
                unmended and self._conflicts(r for r in (*live, *active) if r.needed is None)
            ):
                core = self._core(culprits or self._chain(live, active), active)
            if core is None or (unmended and len(core.rules) > 1 and core.lead.needed is None):
                # A chain with no limit in it may only restate a known conflict: mend those and look again.
                if not all(known.requirements for known in unmended):
                    return
                active = without(active, (known.requirements[-1] for known in unmended))
            elif core.lead.needed is None and any(set(core.rules) & set(known.rules) for known in cores):
                return  # the same chain again, reached from another requirement
            else:
                cores.append(core)
                active = without(active, [core.lead])

    def sufficient(self, also: Sequence[Rule]) -> list[Rule] | None:
        """Few rules that are enough to conflict with the requirements and `also`. None if all are not."""
        fixed = [*self.requirements, *also]
        chosen = self._grow(sorted(self.rules, key=_blame_order), fixed, [])
        return None if self._find(fixed, chosen) is not None else self._shrink(chosen, fixed)

    def tighten(self, cores: Sequence[Core]) -> list[Core]:
        """Drops each requirement whose change would not help, given the other rules; and then any repeats.

        One rule alone may be met by a tile of one row, which the other rules forbid. The user cannot use
        that, so the requirement on rows leaves the conflict, and those other rules join its background.
        """
        kept: list[Core] = []
        for core in cores:
            try:
                core = self._tighten(core, without_leads(self.rules, (c for c in cores if c is not core)))
            except Undecided:
                self.space.complete = False
            if not any(core.requirements and core.requirements == other.requirements for other in kept):
                kept.append(core)
        return kept

    def _tighten(self, core: Core, live: list[Rule]) -> Core:
        lead = core.lead
        others = without_leads(live, [core])
        for requirement in without(reversed(core.requirements), [lead]):
            rest = without(core.requirements, [requirement, lead])
            if requirement not in core.requirements or self._find(others, [lead], rest):
                continue
            if self._find(others, rest) is None:
                continue  # a different rule is in the way, and it is not this conflict's concern
            support = self._grow(others, [lead, *rest], [rule for rule in core.members if rule in others])
            support = self._shrink(support, [lead, *rest])
            needed = [lead, *support, *self._shrink(rest, [lead, *support])]
            core = Core(
                tuple(rule for rule in core.rules if rule in needed),
                tuple(rule for rule in core.requirements if rule in needed),
                tuple(without(support, core.rules)),
            )
        return core

    def _find(self, *groups: Iterable[Rule]) -> Values | None:
        return self.space.find(holding(*groups))

    def _evidently_broken(self, requirements: Sequence[Rule]) -> list[Rule]:
        """The rules that bounds alone show to be broken. That is most, and it takes no solver."""
        space = self.space
        problem = narrow([at for holds in holding(requirements) for at in space.at_points(holds)])
        domains = problem.domains if problem else {}
        fold = Substitution({name: variable(name, values) for name, values in domains.items()})
        broken = [r for r in self.rules if any(fold(at) is FALSE for at in space.at_points(r.holds))]
        return sorted(broken, key=_blame_order)

    def _one_culprit(self, rules: Sequence[Rule], requirements: Sequence[Rule]) -> list[Rule]:
        """A rule that cannot hold under the requirements, with the definitions if it takes them to show that."""
        definitions = [rule for rule in rules if rule.definition]
        suspects = sorted(without(rules, definitions), key=_blame_order)
        for rule in suspects:
            if self._find(requirements, [rule]) is None:
                return [rule]
        if self._find(definitions, requirements) is None:
            return definitions
        for rule in suspects:
            if self._find(definitions, requirements, [rule]) is None:
                return [rule, *definitions]
        return []

    def _chain(self, rules: Sequence[Rule], requirements: Sequence[Rule]) -> list[Rule]:
        """Rules that together cannot hold under the requirements."""
        definitions = [rule for rule in rules if rule.definition]
        suspects = sorted(without(rules, definitions), key=_blame_order)
        # The order in which rules are tried decides the chain, and a short chain is easier to follow.
        simplest = sorted(suspects, key=lambda rule: len(self.space.names_in(rule.holds)))
        chains = (self._grow([*order, *definitions], requirements, []) for order in (suspects, simplest))
        shrunk = [self._shrink(_definitions_first(chain), requirements) for chain in chains]
        return min(shrunk, key=lambda chain: sum(not rule.definition for rule in chain))

    def _grow(self, pool: Sequence[Rule], fixed: Sequence[Rule], start: Sequence[Rule]) -> list[Rule]:
        """Adds a rule that the latest solution breaks until there is none, so each solve stays small."""
        chosen = list(start)
        while (values := self._find(fixed, chosen)) is not None:
            broken = next((r for r in pool if self.space.breaking_point(values, r.holds) is not None), None)
            if broken is None:
                break
            chosen.append(broken)
        return chosen

    def _core(self, rules: Sequence[Rule], requirements: Sequence[Rule]) -> Core:
        if len(rules) > 1:
            rules = self._shrink(_definitions_first(rules), requirements)
        kept = tuple(self._shrink(requirements, rules))
        blamed = sorted((r for r in self.rules if r in rules and not r.definition), key=_blame_order) or rules
        lead = Core(tuple(blamed), kept).lead
        if lead.needed is not None:  # a limit with its figures says it all
            blamed = [rule for rule in blamed if rule is lead]
        return Core(tuple(blamed), kept, tuple(without(rules, blamed)))

    def _shrink(self, candidates: Sequence[Rule], fixed: Sequence[Rule]) -> list[Rule]:
        """A minimal part of `candidates` that conflicts with `fixed`. Later ones are dropped first."""
        if not candidates or (fixed and self._conflicts(fixed)):
            return []
        return self._halve(list(candidates), list(fixed))

    def _halve(self, candidates: list[Rule], fixed: list[Rule]) -> list[Rule]:
        """Junker's QuickXplain, for candidates that conflict with `fixed`, which alone can hold."""
        if len(candidates) == 1:
            return candidates
        first, second = candidates[: len(candidates) // 2], candidates[len(candidates) // 2 :]
        if self._conflicts([*fixed, *first]):
            return self._halve(first, fixed)
        later = self._halve(second, [*fixed, *first])
        return [*self._shrink(first, [*fixed, *later]), *later]

    def _conflicts(self, rules: Iterable[Rule]) -> bool:
        """Keeps a member in doubt: the conflict stays true, though it may then not be minimal."""
        try:
            with self.space.spending(1 / 8):
                return self._find(rules) is None
        except Undecided:
            self.space.complete = False
            return False


def _definitions_first(rules: Iterable[Rule]) -> list[Rule]:
    return sorted(rules, key=lambda rule: (not rule.definition, _blame_order(rule)))


def _blame_order(rule: Rule) -> tuple[bool, bool]:
    return rule.kind != "hardware", rule.needed is None
