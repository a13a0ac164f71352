"""What decides branches, loop ends and slots: given values for one run, or Z3 for all runs at once."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, count

import numpy as np

from tileproof.constraints import smt
from tileproof.constraints.errors import Undecided
from tileproof.constraints.evaluate import evaluate
from tileproof.constraints.expr import Expr, all_of, integer, lift, variables, walk
from tileproof.planner.analysis.verifier.concurrency.footprints import MOST_VALUES
from tileproof.planner.analysis.verifier.concurrency.script import MOST_TRIPS, Script, counter
from tileproof.planner.analysis.verifier.concurrency.state import Question, State
from tileproof.planner.analysis.verifier.lookups import is_exact
from tileproof.planner.analysis.verifier.products import is_nonlinear
from tileproof.planner.analysis.verifier.prover import Prover, related
from tileproof.planner.analysis.verifier.terms import Rewriter, cases, grid, linear, names, tabulate
from tileproof.planner.analysis.verifier.work import spend

# A counter near this number stands for its depth's unknown base, plus its distance from this number.
_BASE = 1 << 50
_PATIENCE = 12
_LONGEST_PERIOD = 64
_MOST_LISTED = 4096
_TOO_MANY = "a shared address or a barrier's operand depends on blocks, sizes or trips in too many ways"


@dataclass(frozen=True, eq=False)
class Term:
    expr: Expr
    depths: tuple[int, ...]
    slots: tuple[tuple[int, str], ...]


class Fork(Exception):
    """The path so far leaves a term more than one value, or none if it is impossible."""

    def __init__(self, question: Question, values: tuple[int, ...]) -> None:
        self.question, self.values = question, values


class Paths:
    def __init__(self, script: Script) -> None:
        self.script = script
        self._terms: dict[Expr, Term] = {}
        self._known: dict[Question, int | None] = {}

    def value(self, state: State, agent: int, expr: Expr) -> int:
        if expr.op == "const":
            return expr.lo
        question = self._question(state, agent, expr)
        if question not in self._known:
            self._known[question] = self._constant(question)
        known = self._known[question]
        return self._choose(state, question) if known is None else known

    def _question(self, state: State, agent: int, expr: Expr) -> Question:
        term = self._terms.get(expr) or self._term(expr)
        counters, slots = state.counters[agent], state.slots[agent]
        return term, tuple([counters[d] for d in term.depths]), tuple([slots[i] for i, _ in term.slots])

    def _term(self, expr: Expr) -> Term:
        depth = max(agent.depth for agent in self.script.agents)
        depths = tuple(d for d in range(depth) if counter(d).name in names(expr))
        slots = tuple(slot for slot in enumerate(self.script.slots) if slot[1] in names(expr))
        return self._terms.setdefault(expr, Term(expr, depths, slots))

    def _constant(self, question: Question) -> int | None:
        raise NotImplementedError

    def _choose(self, state: State, question: Question) -> int:
        raise NotImplementedError


def _bindings(question: Question) -> dict[str, int]:
    term, counters, slots = question
    bound = {counter(depth).name: value for depth, value in zip(term.depths, counters, strict=True)}
    return bound | {name: value for (_, name), value in zip(term.slots, slots, strict=True)}


class OnePath(Paths):
    def __init__(self, script: Script, values: Mapping[str, int]) -> None:
        super().__init__(script)
        self.values = values

    def _constant(self, question: Question) -> int:
        spend(30)
        if not is_exact(question[0].expr):
            raise Undecided("it depends on a value that is not followed exactly")
        return int(evaluate(question[0].expr, {**self.values, **_bindings(question)}))


class AllPaths(Paths):
    """Follows every value that Z3 cannot rule out.

    After `window` trips, the counters of a depth become an unknown base plus small offsets, and facts about
    trips further back are forgotten. Both steps only admit more runs, and they leave finitely many states:
    once no new one appears, the states found are an inductive invariant of the loops.
    """

    def __init__(self, script: Script, prover: Prover, window: int, coarse: bool) -> None:
        """If `coarse`, only sums and the remainders of counters are understood, which is usually enough."""
        super().__init__(script)
        self.window, self.coarse = window, coarse
        self._budget = prover.budget
        self._opaque, self._stand_ins = _is_not_a_sum if coarse else is_nonlinear, count()
        self._relax = Rewriter(self._stand_in)
        # A base is a multiple of its depth's period, so that remainders follow from the offset alone.
        self._periods = {counter(depth).name: 1 for depth in range(max(a.depth for a in script.agents))}
        for node in walk(*(term for agent in script.agents for op in agent.ops for term in op.terms)):
            if period := _period(node):
                (name,) = names(node)
                self._periods[name] = math.lcm(self._periods[name], period)
        self._instances: dict[Question, Expr] = {}
        self._statements: dict[tuple[Question, int], Expr] = {}
        self._options: dict[object, tuple[int, ...]] = {}

    @cached_property
    def _session(self) -> smt.Session:
        session = smt.Session(self._budget)
        session.add(*map(self._relax, self.script.facts))
        return session

    def _stand_in(self, node: Expr) -> Expr | None:
        return (
            integer(f"#{next(self._stand_ins)}", node.lo, node.hi)
            if node.op == "lookup" or self._opaque(node)
            else None
        )

    def assume(self, state: State, question: Question, value: int) -> None:
        term, counters, slots = question
        pairs = zip(term.depths, counters, strict=True)
        real = tuple(at - _BASE + state.bases[d] if _is_relative(at) else at for d, at in pairs)
        state.facts[question] = value
        state.history = ((term, real, slots), tuple(map(_is_relative, counters)), value, state.history)

    def conditions(self, state: State) -> list[Expr]:
        """What sizes and blocks would have to satisfy for a real run to make the state's choices.

        The real run may make more trips before those that the path took from an unknown base.
        """
        found, link = [], state.history
        while link:
            spend(20)
            question, relative, value, link = link
            bound = {name: lift(at) for name, at in _bindings(question).items()}
            for name in (counter(depth).name for depth in compress(question[0].depths, relative)):
                bound[name] += integer(f"skipped.{name}", 0, MOST_TRIPS, self._periods[name])
            found.append(_equals(Rewriter.by_name(bound)(question[0].expr), value))
        return found[::-1]

    def generalise(self, state: State) -> None:
        for depth, period in enumerate(self._periods.values()):
            inside = [counters[depth] for counters in state.counters if len(counters) > depth]
            relative = [at for at in inside if _is_relative(at)]
            least, shift = min(relative or inside, default=0), 0
            starts = not relative and least >= self._least_base(period) and self._ready(state, depth, least)
            if relative or starts:
                offset = least - (0 if starts else _BASE)
                state.bases[depth] = (0 if starts else state.bases[depth]) + offset - offset % period
                shift = _BASE + offset % period - least
            for agent, counters in enumerate(state.counters if shift else ()):
                if len(counters) > depth and (starts or _is_relative(counters[depth])):
                    state.counters[agent] = _moved(counters, depth, shift)
            outer, facts = (
                min((counters for counters in state.counters if len(counters) > depth), default=()),
                {},
            )
            for (term, counters, slots), value in state.facts.items():
                place = term.depths.index(depth) if depth in term.depths else None
                # A fact about a later trip of an outer loop waits, as it is, for the others to get there.
                later = starts and place and counters[:place] > tuple(outer[d] for d in term.depths[:place])
                if place is not None and not (later and not _is_relative(counters[place])):
                    if starts != _is_relative(counters[place]):
                        oldest = least - (self.window if depth == term.depths[-1] else 0)
                        if not (relative or starts) or counters[place] < oldest:
                            continue
                        counters = _moved(counters, place, shift)
                    elif starts:
                        continue  # it speaks of an earlier base
                facts[term, counters, slots] = value
            state.facts = facts

    def _least_base(self, period: int) -> int:
        return -(-self.window // period) * period

    def _ready(self, state: State, depth: int, least: int) -> bool:
        """Whether all the agents seem to be in one loop. One that has yet to enter it needs its first facts."""
        running = [
            (agent, pc, counters)
            for agent, pc, counters in zip(self.script.agents, state.pcs, state.counters, strict=True)
            if agent.depth > depth and pc < len(agent.ops)
        ]
        # Loops seem to be one if as many come before each, or if they end by the same test.
        together = len({(counters[:depth], len(counters) > depth) for *_, counters in running}) == 1 and (
            len({agent.loops_entered[pc][depth] for agent, pc, _ in running}) == 1
            or len({agent.loop_test(pc, depth) for agent, pc, _ in running}) == 1
        )
        return together or least >= self.window + _PATIENCE

    def value(self, state: State, agent: int, expr: Expr) -> int:
        value = super().value(state, agent, expr)
        if expr.sort == "bool" and not expr.is_const and self._terms[expr].depths:
            state.facts[self._question(state, agent, expr)] = (
                value  # it says something once it is generalised
            )
        return value

    def _constant(self, question: Question) -> int | None:
        bound = _bindings(question)

        def rule(node: Expr) -> Expr | None:
            if len(names(node)) > 1:
                return None
            (name,) = names(node)
            if not _is_relative(bound.get(name, 0)):
                return lift(bound[name]) if node.op == "var" and name in bound else None
            period, offset = self._periods[name], bound[name] - _BASE
            if node.op == "var":
                step = 1 if self.coarse else period
                return integer(f"base.{name}", self._least_base(period), MOST_TRIPS, step) + offset
            own = _period(node)
            return lift(evaluate(node, {name: offset % period})) if own and period % own == 0 else None

        instance = Rewriter(rule)(question[0].expr)
        if instance.is_const:
            return instance.lo
        self._instances[question] = self._relax(instance)
        return None

    def _statement(self, question: Question, value: int) -> Expr:
        if (question, value) not in self._statements:
            known = self._instances.get(question)
            constant = None if known is not None else self._constant(question)
            instance = self._instances[question] if constant is None else lift(constant)
            self._statements[question, value] = _equals(instance, value)
        return self._statements[question, value]

    def _choose(self, state: State, question: Question) -> int:
        if question in state.facts:
            return state.facts[question]
        whole = (question, frozenset(state.facts.items()))
        if whole not in self._options:
            instance = self._instances[question]
            near = related([instance], [self._statement(*fact) for fact in state.facts.items()])[0][1:]
            key = (instance, frozenset(near))
            if key not in self._options:
                self._options[key] = self._possible(instance, near)
            self._options[whole] = self._options[key]
        values = self._options[whole]
        if len(values) != 1:
            raise Fork(question, values)
        self.assume(state, question, values[0])
        return values[0]

    def _possible(self, instance: Expr, facts: list[Expr]) -> tuple[int, ...]:
        every = variables(instance, *facts)
        if cases(var.domain for var in every.values()) <= _MOST_LISTED:
            values, possible = tabulate(
                [instance, all_of(*facts)], grid({n: v.domain for n, v in every.items()})
            )
            if len(listed := np.unique(values[possible])) <= MOST_VALUES:
                return tuple(map(int, listed))
            if every.keys().isdisjoint(variables(*map(self._relax, self.script.facts))):
                raise Undecided(_TOO_MANY)  # Z3 knows nothing that would rule some out
        found: list[int] = []
        opaque = (var.domain for name, var in variables(instance).items() if name.startswith("#"))
        hopeless = self.coarse and min(cases(opaque), instance.hi - instance.lo) > MOST_VALUES * (
            instance.factor or 1
        )
        while len(found) <= MOST_VALUES and not hopeless:
            if instance.sort == "bool" and len(found) == 2:
                return tuple(sorted(found))
            spend(500 + 30 * (len(facts) + len(found)))
            self._session.translate(instance)
            answer = self._session.check(*facts, *(~_equals(instance, value) for value in found))
            if answer == "unknown":
                raise Undecided("the solver's budget ran out")
            if answer == "unsat":
                return tuple(sorted(found))
            term = self._session.solver.model().eval(self._session.translate(instance), model_completion=True)
            found.append(int(bool(term)) if instance.sort == "bool" else term.as_long())
        raise Undecided(_TOO_MANY)


def _is_not_a_sum(node: Expr) -> bool:
    return is_nonlinear(node) or node.op in ("div", "mod", "min", "max", "select", "xor")


def _period(node: Expr) -> int:
    """After how many trips `(a * counter + b) // c % d` repeats; 0 for any other form, or a long period."""
    if node.op != "mod" or not node.args[1].is_const or len(names(node)) > 1:
        return 0
    dividend, period = node.args[0], node.args[1].lo
    if dividend.op == "div" and dividend.args[1].is_const:
        dividend, period = dividend.args[0], period * dividend.args[1].lo
    atoms = list(linear(dividend, lambda _: False)[0].items())
    if len(atoms) != 1 or atoms[0][0].op != "var" or not atoms[0][0].name.startswith("trip#"):
        return 0
    period //= math.gcd(period, atoms[0][1].lo)
    return period if period <= _LONGEST_PERIOD else 0


def _is_relative(at: int) -> bool:
    return at > _BASE // 2


def _moved(values: tuple[int, ...], place: int, by: int) -> tuple[int, ...]:
    return (*values[:place], values[place] + by, *values[place + 1 :])


def _equals(expr: Expr, value: int) -> Expr:
    return expr == value if expr.sort == "int" else expr if value else ~expr
