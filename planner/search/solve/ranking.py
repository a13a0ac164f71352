"""The schedules of a scope, best first, as confirmed plans."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tileproof.constraints.conflicts import holding
from tileproof.constraints.errors import Undecided
from tileproof.constraints.evaluate import Evaluator
from tileproof.constraints.expr import FALSE, Expr, any_of, maximum, select, total
from tileproof.constraints.figures import sample_sizes
from tileproof.constraints.outcome import Budget, Outcome, SolverError
from tileproof.constraints.space import Space
from tileproof.planner.backends.planned import Confirmation
from tileproof.planner.search.explain import Infeasible
from tileproof.planner.search.explain.diagnosis import diagnose
from tileproof.planner.search.plans.plan import Plan
from tileproof.planner.search.question import Question
from tileproof.planner.search.solve.branching import branching
from tileproof.planner.search.solve.scopes import Scope, scopes


def ranked_plans(
    question: Question, budget: Budget | float | None, *, prove_optimal: bool = False
) -> Iterator[Plan]:
    """Yields at least one plan, or raises. A `Budget` is shared by all of them; a number is each one's."""
    from tileproof.constraints import smt

    ranking = _Ranking(question, Budget.of(budget))
    outcome = ranking.first()
    if outcome.status == "infeasible":
        raise _refusal(question, ranking.space)
    warnings = ranking.scope.warnings
    least = outcome.objective if outcome.status == "optimal" and not warnings else None
    rules = holding(question.rules, question.model.guarantees, question.requirements)
    what = "a schedule"
    while outcome.found:
        if not smt.confirm(rules, outcome.values | ranking.space.points[0]):
            raise SolverError(f"Z3 rejects the schedule that CP-SAT chose: {outcome.values}")
        plan = question.plan(outcome.values)
        confirmed: Confirmation = "solved"
        notes = [*plan.warnings, *warnings]
        if outcome.status != "optimal":
            notes.append("the budget ran out, so a better schedule may exist")
        elif prove_optimal and outcome.objective == least:
            if ranking.nothing_better(outcome):
                confirmed = "proved_optimal"
            else:
                notes.append("the budget ran out before Z3 could confirm that nothing is cheaper")
        plan = replace(plan, confirmed=confirmed, warnings=tuple(notes))
        yield replace(plan, status="optimal") if outcome.objective == least else plan
        ranking.space.budget, what = Budget.of(budget), "the next schedule"
        outcome = ranking.after(outcome)
    if outcome.status == "unknown":
        raise Undecided(
            f"the solver spent its budget of {ranking.space.budget.units:g} before it found {what} "
            "or showed that there is none; raise budget= or pin some fields with where="
        )


def _refusal(question: Question, space: Space) -> Exception:
    rules = holding(question.rules, question.requirements)
    if question.model.guarantees and space.solve(rules, {}).status != "infeasible":
        return Undecided(
            f"no schedule of {question.op} is sure to fit: the {question.lowering} compiler's use of "
            "resources is known only within bounds, and they lie either side of a limit"
        )
    fresh = Space(question.model, space.budget)  # so that the sizes it reports are the smallest that fail
    return Infeasible(diagnose(question, fresh, lambda *asked: next(ranked_plans(*asked))))


class _Ranking:
    scope: Scope

    def __init__(self, question: Question, budget: Budget) -> None:
        model = question.model
        self.question, self.space = question, Space(model, budget)
        for sample in sample_sizes(model):
            self.space.include(dict(sample))
        at_samples = self.space.at_points
        first = () if question.objective is None else (maximum(*at_samples(question.objective)),)
        self.objectives = (*first, total(at_samples(total(model.cost.terms.values()))))
        # What is worth searching at one size of a range is worth searching for the range.
        soft = (*model.pruning, *question.yielding)
        self._pruning = [any_of(*at_samples(rule.holds)) for rule in soft]
        self._left: list[Expr] = []

    def first(self) -> Outcome:
        """The best schedule, whatever the pruning rules say. It breaks the fewest, and the rest bind later ones."""
        broken = total(select(rule, 0, 1) for rule in self._pruning)
        for scope in scopes(self.question, self.space, self._pruning):
            self.scope = scope
            best = self._best(scope.conditions, (*self.objectives, broken))
            if best.status != "infeasible":
                break
        best = replace(best, objective=best.objective[:-1])
        if best.status == "unknown" and scope.witness:
            best = Outcome("feasible", scope.witness)
        if best.found:
            self._left = [*scope.conditions, *filter(Evaluator(best.values), self._pruning)]
        return best

    def after(self, last: Outcome) -> Outcome:
        """The best schedule that differs from all those before, in a field that shapes the kernel."""
        shaping = (item.var for item in self.question.model.fields.values() if item.shapes_kernel)
        self._left.append(any_of(*(var != last.values[var.name] for var in shaping)))
        return self._best(self._left, self.objectives)

    def _best(self, conditions: Sequence[Expr], objectives: Sequence[Expr]) -> Outcome:
        domains = self.scope.domains
        return self.space.solve(conditions, domains, objectives, ordered=True, branching=branching(domains))

    def nothing_better(self, best: Outcome) -> bool:
        """Whether Z3 proves, with no help from CP-SAT or the pruning rules, that nothing beats `best`."""
        from tileproof.constraints import smt

        conditions = [each for condition in self.scope.conditions for each in self.space.at_points(condition)]
        conditions.append(_before(self.objectives, best.objective))
        outcome = smt.solve(conditions, domains=self.scope.domains, budget=self.space.budget)
        if outcome.found:
            raise SolverError(f"Z3 found a schedule that beats CP-SAT's optimum: {outcome.values}")
        return outcome.status == "infeasible"


def _before(objectives: Sequence[Expr], values: Sequence[int]) -> Expr:
    before = FALSE
    for objective, value in zip(objectives[::-1], values[::-1], strict=True):
        before = (objective < value) | ((objective == value) & before)
    return before
