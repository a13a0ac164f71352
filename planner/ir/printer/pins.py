"""The arrays that a wgmma wait or fence has to pin, beyond those that it names.

The compiler keeps an ordinary access on its side of such a statement only if that statement pins the array.
"""

from collections.abc import Sequence
from typing import TypeAlias

from tileproof.planner.ir import statements as s
from tileproof.planner.ir.memory import Registers
from tileproof.planner.ir.program import all_statements

Crossed: TypeAlias = s.WgmmaWait | s.WgmmaFence
_WRITTEN = -1
Facts: TypeAlias = frozenset[tuple[Registers, int | Crossed]]
"""What may hold of an array: it was written; a wgmma into it lies so many commits back; or it crossed, unpinned."""


class MissingPins:
    def __init__(self, body: Sequence[s.AnyStatement]) -> None:
        statements = list(all_statements(body))
        products = (item for item in statements if isinstance(item, s.Wgmma))
        self._arrays = {use.registers for item in products for use in item.effects.registers}
        self._oldest = max((item.pending for item in statements if isinstance(item, s.WgmmaWait)), default=0)
        self._missing: dict[Crossed, set[Registers]] = {}
        self._loops: dict[tuple[s.For, Facts], Facts] = {}
        if self._arrays:
            self._through(body, frozenset())

    def at(self, statement: Crossed) -> list[Registers]:
        return sorted(self._missing.get(statement, ()), key=lambda array: array.name)

    def _through(self, body: Sequence[s.AnyStatement], facts: Facts) -> Facts:
        for statement in body:
            facts = self._after(statement, facts)
            if isinstance(statement, s.For):
                facts = self._looped(statement, facts)
            elif statement.effects.body:
                facts |= self._through(statement.effects.body, facts)
        return facts

    def _looped(self, loop: s.For, facts: Facts) -> Facts:
        """It remembers its answers, since each loop goes through its body at least twice."""
        if (key := (loop, facts)) not in self._loops:
            first = self._through(loop.body, facts)
            facts = first if loop.start.hi < loop.stop.lo else facts | first
            while not (more := self._through(loop.body, facts)) <= facts:
                facts |= more
            self._loops[key] = facts
        return self._loops[key]

    def _after(self, statement: s.AnyStatement, facts: Facts) -> Facts:
        effects = statement.effects
        if isinstance(statement, s.WgmmaCommit):
            return frozenset((array, self._aged(fact)) for array, fact in facts)
        if isinstance(statement, Crossed):
            crossed = ((array, _crossing(statement, fact)) for array, fact in facts)
            return frozenset(
                (array, new)
                for array, new in crossed
                if array not in effects.pins or (isinstance(new, int) and new != _WRITTEN)
            )
        if isinstance(statement, s.Declare):
            return frozenset(pair for pair in facts if pair[0] is not statement.registers)
        used = self._arrays.intersection(use.registers for use in effects.registers)
        ordering = s.WgmmaFence if isinstance(statement, s.Wgmma) else s.WgmmaWait
        for array, fact in facts if used else ():
            if array in used and isinstance(fact, ordering):
                self._missing.setdefault(fact, set()).add(array)
        if isinstance(statement, s.Wgmma):
            return facts | {(statement.d.registers, 0)}
        written = used.intersection(use.registers for use in effects.registers if use.writes)
        return facts.union((array, _WRITTEN) for array in written)

    def _aged(self, fact: int | Crossed) -> int | Crossed:
        return min(fact + 1, self._oldest + 1) if isinstance(fact, int) and fact != _WRITTEN else fact


def _crossing(statement: Crossed, fact: int | Crossed) -> int | Crossed:
    """The statement itself, where it is what orders this fact before later accesses."""
    if not isinstance(fact, int):
        return fact
    orders = fact > statement.pending if isinstance(statement, s.WgmmaWait) else fact == _WRITTEN
    return statement if orders else fact
