"""Which of the registers that wgmma uses a statement touches, as a mask with a bit for each word."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tileproof.constraints.errors import Undecided
from tileproof.constraints.expr import Expr
from tileproof.planner.analysis.verifier.concurrency.agents import Agent
from tileproof.planner.analysis.verifier.concurrency.footprints import THREAD, named_parameters, parameterised
from tileproof.planner.analysis.verifier.sites import THREAD_NAMES, Loop, SymbolicLaunch
from tileproof.planner.analysis.verifier.terms import grid, names, tabulate
from tileproof.planner.ir.effects import RegisterUse
from tileproof.planner.ir.memory import Registers


class Words:
    """Numbers the words of every array that a wgmma uses.

    A mask of unfenced words has a plane of those for ordinary uses, and then one for each shape of wgmma.
    """

    def __init__(self, launch: SymbolicLaunch) -> None:
        self.launch = launch
        self.first: dict[Registers, int] = {}
        self._shapes: dict[tuple[int, ...], int] = {}
        for site in launch.sites:
            if site.effects.product == "wgmma":
                self._shapes.setdefault(site.effects.shape, len(self._shapes) + 1)
                for use in site.effects.registers:
                    self.first.setdefault(use.registers, sum(array.words for array in self.first))
        self.count = sum(array.words for array in self.first)
        self._touches: dict[object, Touch] = {}

    def touch(self, uses: Sequence[RegisterUse], folded: Sequence[Loop]) -> Touch:
        key = (*((use.registers, use.start, use.width, use.count, use.condition) for use in uses), *folded)
        if key not in self._touches:
            self._touches[key] = Touch(self, uses, folded)
        return self._touches[key]

    def by_shape(self, mask: int, shape: tuple[int, ...]) -> int:
        """The words in the plane of its shape. Where there is only one shape, none needs to be kept."""
        return mask << self._shapes[shape] * self.count if len(self._shapes) > 1 else 0

    def of_other_shapes(self, planes: int, shape: tuple[int, ...]) -> int:
        found = 0
        for other, plane in self._shapes.items():
            if other != shape:
                found |= planes >> plane * self.count
        return found & (1 << self.count) - 1

    def register_at(self, mask: int) -> tuple[Registers, int]:
        """The array and word of the lowest bit of a mask."""
        bit = (mask & -mask).bit_length() - 1
        array = max((item for item, first in self.first.items() if first <= bit), key=self.first.__getitem__)
        return array, bit - self.first[array]


class Touch:
    """Some uses over all the trips of the folded loops, as a function of the `parameters` of their guards."""

    def __init__(self, words: Words, uses: Sequence[RegisterUse], folded: Sequence[Loop]) -> None:
        self._words, self._uses = words, uses
        self._axes = {loop.var.name: loop.values or () for loop in folded}
        for use in uses:
            if not names(use.start) <= self._axes.keys():
                raise Undecided(f"{use.registers.name} has an index that is not constant")
        local = THREAD_NAMES | self._axes.keys()
        self.parameters, self._guards = parameterised([use.condition for use in uses], local)
        self._by_thread = any(names(guard) & THREAD_NAMES for guard in self._guards)
        self._masks: dict[object, int] = {}

    def mask(self, parameters: tuple[int, ...], agent: Agent) -> int:
        if (key := (parameters, self._by_thread and agent)) not in self._masks:
            given = named_parameters(parameters)
            found = 0
            for use, guard in zip(self._uses, self._guards, strict=True):
                found |= self._one(use, guard, given, agent) << self._words.first[use.registers]
            self._masks[key] = found
        return self._masks[key]

    def _one(self, use: RegisterUse, guard: Expr, given: dict[str, int], agent: Agent) -> int:
        named = names(use.start) | names(guard)
        axes = {name: values for name, values in self._axes.items() if name in named}
        values = grid(axes | {THREAD: agent.threads.tolist() if named & THREAD_NAMES else [0]})
        threads = self._words.launch.thread_values(values[THREAD])
        starts, runs = tabulate([use.start, guard], values | threads | given)
        found = 0
        for first in np.unique(starts[runs & (starts >= 0)]).tolist():
            low, high = first * use.width // 32, -(-(first + use.count) * use.width // 32)
            found |= (1 << high) - (1 << low)
        return found & (1 << use.registers.words) - 1
