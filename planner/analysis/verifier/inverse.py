"""Inverts index maps digit by digit.

Given `row = 128 * (work % tiles) + l`, it reads `work % tiles` and `l` off `row`; with `work // tiles` from
another equation it has `work`, and from `work = block_x + grid * trip` the block. This gives three results:

- The variables that the indices determine. Each step is taken only with a proof that the lower digits stay
  below the weight of the next, so two runs with equal indices agree on these variables.
- What the facts about those variables say of the indices, which keeps the writes of two statements apart.
- A candidate run for any indices, and the condition under which that run exists and gives them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tileproof.constraints.expr import FALSE, Expr, all_of, lift, maximum, total, variables
from tileproof.constraints.problem import narrow
from tileproof.planner.analysis.verifier.prover import Prover
from tileproof.planner.analysis.verifier.sites import Loop
from tileproof.planner.analysis.verifier.terms import Rewriter, linear, names


def _pinned_loops(loops: Sequence[Loop], facts: Sequence[Expr]) -> Iterator[tuple[Expr, Expr]]:
    """Loops that guards leave one trip. Its variable may have been folded out of the indices."""
    for var in (loop.var for loop in loops):
        left = narrow([fact for fact in facts if names(fact) == names(var)])
        if left and (values := left.domains.get(var.name)) and values[0] == values[-1]:
            yield var, lift(values[0])


class Inverse:
    def __init__(
        self,
        equations: Sequence[tuple[Expr, Expr]],
        loops: Sequence[Loop],
        facts: Sequence[Expr],
        given: frozenset[str],
        prover: Prover,
    ) -> None:
        """Each equation is (an expression, its value). The values mention only `given` variables.

        A fact that equates two things is one more equation, once either is known.
        """
        self._loops, self._facts, self._given, self._prover = loops, facts, given, prover
        self._values: dict[Expr, Expr] = {}
        self._known: dict[Expr, bool] = {}
        self._implied: set[Expr] = set()  # nodes whose value follows from those that their parts were given
        self._needs: list[Expr] = []
        stated = [fact.args[::way] for fact in facts if fact.op == "eq" for way in (1, -1)]
        self._stated = [(a, b) for a, b in stated if a.sort == "int" and not names(b) <= given]
        self._pending = [
            *equations,
            *((a, b) for a, b in stated if names(b) <= given and not names(a) <= given),
        ]
        self._pending += _pinned_loops(loops, facts)
        self.value = Rewriter(self._values.get)
        self._variables = variables(*facts, *(expr for expr, _ in self._pending))
        while self._step(strict=True):
            pass
        self._determined = {name for name, var in self._variables.items() if self._is_known(var)}
        self.necessary = [self.value(fact) for fact in facts if self._is_known(fact)]
        """True of any indices that a run gives."""

    def determines(self, var: Expr) -> bool:
        return var.lo == var.hi or var.name in self._determined

    def complete(self, *mentioned: Expr) -> Expr:
        """Chooses the variables still open, and gives the condition under which the candidate is a real run.

        Afterwards `value` maps any expression over the facts' and the `mentioned` variables.
        """
        starts = {loop.var.name: loop.start for loop in self._loops}
        every = {**self._variables, **variables(*mentioned, *starts.values())}
        trips = {loop.trip.name for loop in self._loops} - set(starts)
        outermost_first = [name for name in every if name not in starts and name not in trips]
        for name in (*outermost_first, *starts, *trips):
            while self._step(strict=True) or self._step(strict=False):
                pass
            if name in every and not self._is_known(var := every[name]):
                self._assign(var, self.value(starts[name]) if name in starts else lift(var.lo))
        while self._step(strict=False):
            pass
        if self._pending:
            return FALSE
        for node, value in self._values.items():
            if node.op == "var":
                on_step = maximum(value - node.lo, 0) % (node.factor or 1) == 0
                self._needs += [value >= node.lo, value <= node.hi, on_step]
            elif node not in self._implied:
                self._needs.append(self.value.inside(node) == value)
        return all_of(*self._needs, *map(self.value, self._facts))

    def _holds(self, goal: Expr) -> bool:
        return self._prover.holds(self._facts, goal, quick=True)

    def _is_known(self, node: Expr) -> bool:
        if node not in self._known:
            given = node.name in self._given if node.op == "var" else all(map(self._is_known, node.args))
            self._known[node] = given or node in self._values
        return self._known[node]

    def _assign(self, node: Expr, value: Expr) -> None:
        self._values[node] = value
        self._known.clear()
        if node.op in ("add", "sub", "mul"):
            self._pending.append((node, value))

    def _step(self, strict: bool) -> bool:
        for position, (expr, value) in enumerate(self._pending):
            if self._read_digits(expr, value, strict):
                del self._pending[position]
                return True
        for loop in self._loops:
            if loop.needs_trip and self._is_known(loop.var) and not self._is_known(loop.counted):
                self._assign(loop.counted, self.value(loop.var))
                return True
        for position, (unknown, known) in enumerate(self._stated):
            if self._is_known(known) and not self._is_known(unknown):
                self._pending.append((unknown, self.value(known)))
                del self._stated[position]
                return True
        if any(self._unclamp(node, strict) for node in list(self._values) if node.op in ("min", "max")):
            return True
        divisions = [node for node in self._values if node.op in ("div", "mod")]
        unjoined = [n for n in divisions if not self._is_known(n.args[0]) and self._is_known(n.args[1])]
        return any(map(self._join, unjoined)) or any(self._take_alone(node, strict) for node in unjoined)

    def _read_digits(self, expr: Expr, value: Expr, strict: bool) -> bool:
        assigned = self._values.get(expr) is value and expr.op in ("add", "sub", "mul")
        terms, rest = linear(expr, lambda node: self._is_known(node) and not (assigned and node is expr))
        if (assigned and expr in terms) or any(scale.lo <= 0 <= scale.hi for scale in terms.values()):
            return False
        # Each digit counts up from zero: (atom, its value at digit 0, what a step adds to it, the weight).
        digits = []
        for atom, scale in terms.items():
            unit = atom.factor or 1
            if scale.lo > 0:
                digits.append((atom, atom.lo // unit * unit, unit, scale * unit))
            else:
                digits.append((atom, -(-atom.hi // unit) * unit, -unit, scale * -unit))
        digits.sort(key=lambda digit: (digit[3].hi, digit[0].hi - digit[0].lo))
        parts = [(atom - origin) * terms[atom] for atom, origin, _, _ in digits]
        carries = (total(parts[:place]) < digits[place][3] for place in range(1, len(digits)))
        if strict and not all(self._holds(no_carry) for no_carry in carries):
            return False
        left = (
            value
            - self.value(rest)
            - total(self.value(terms[atom]) * origin for atom, origin, _, _ in digits)
        )
        weights = [self.value(weight) for *_, weight in digits]
        self._needs.append(left >= 0)
        left = maximum(left, 0)
        for (atom, origin, unit, _), weight in zip(digits[::-1], weights[::-1], strict=True):
            self._needs.append(weight >= 1)
            self._assign(atom, left // maximum(weight, 1) * unit + origin)
            left %= maximum(weight, 1)
        self._needs.append(left == 0)
        if assigned:
            self._implied.add(expr)
        return True

    def _unclamp(self, node: Expr, strict: bool) -> bool:
        """Sees through a minimum or maximum whose other side never wins."""
        unknown = [arg for arg in node.args if not self._is_known(arg)]
        if len(unknown) != 1 or (strict and not self._holds(node == unknown[0])):
            return False
        self._assign(unknown[0], self.value(node))
        return True

    def _join(self, node: Expr) -> bool:
        """Finds a dividend from its quotient and its remainder."""
        dividend, divisor = node.args
        quotient, remainder = dividend // divisor, dividend % divisor
        nested = dividend.op == "mod" and divisor.is_const and dividend.args[1].factor % divisor.lo == 0
        if nested and not self._is_known(remainder):
            remainder = dividend.args[0] % divisor
        if not (self._is_known(quotient) and self._is_known(remainder)):
            return False
        whole, left, unit = map(self.value, (quotient, remainder, divisor))
        self._needs += [whole >= 0, left >= 0, left < unit]
        self._implied.update((quotient, dividend % divisor))
        self._assign(dividend, whole * unit + left)
        return True

    def _take_alone(self, node: Expr, strict: bool) -> bool:
        """Takes the missing quotient or remainder to be zero."""
        dividend, divisor = node.args
        if strict and not (node.op == "mod" and self._holds(dividend < divisor)):
            return False
        value, unit = self.value(node), self.value(divisor)
        self._needs += [value >= 0, value < unit if node.op == "mod" else unit >= 1]
        self._implied.add(node)
        self._assign(dividend, value if node.op == "mod" else value * unit)
        return True
