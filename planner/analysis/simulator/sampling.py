"""Which blocks to run, when a problem is too large to run whole or the caller has named some.

The sample is of the main program's tiles, corners first, each with every slice of its sum. Elementwise
programs before it run where those tiles read, and those after it run where something has been written.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from tileproof.constraints.errors import InputError, unknown_name
from tileproof.constraints.evaluate import evaluate
from tileproof.planner.analysis.simulator.formats import Array
from tileproof.planner.analysis.simulator.survey import (
    Boxes,
    Survey,
    batch_size,
    is_elementwise,
    tile_loops,
)
from tileproof.planner.analysis.simulator.tensors import GlobalMemory
from tileproof.planner.ir.memory import Tensor
from tileproof.planner.ir.program import Module, Program, all_statements
from tileproof.planner.ir.statements import Atomic, Index

Blocks: TypeAlias = Sequence[int | Sequence[int]]

# In estimated seconds, which do not depend on the machine, so that a sample is the same everywhere.
_WHOLE_LIMIT = 8.0
_SAMPLE_BUDGET = 2.0
_MOST_TILES = 12
_MOST_CANDIDATES = 1 << 20
_CHUNK = 1 << 18


@dataclass(frozen=True)
class Selection:
    """Clusters by number, and for each the trip of the tile loops to run. A cluster may recur."""

    clusters: Array
    trips: Array | None = None
    supplies: bool = False
    """These are the clusters that should write all that a later program's sample reads."""


class Grid:
    def __init__(self, program: Program, sizes: Mapping[str, int]) -> None:
        self.program = program
        self.shape: tuple[int, ...] = tuple(evaluate(extent, sizes) for extent in program.grid)
        self.clusters = math.prod(self.shape) // program.cluster
        self.survey = Survey(program, sizes, tile_loops(program))

    def blocks(self, clusters: Array) -> Array:
        """A row of (x, y, z) for each block of these clusters."""
        size, (x, y, _) = self.program.cluster, self.shape
        number = (clusters[:, None] * size + np.arange(size)).reshape(-1)
        return np.stack([number % x, number // x % y, number // (x * y)], axis=1)

    def named(self, blocks: Blocks) -> Selection:
        numbers = []
        for block in blocks:
            try:
                if isinstance(block, int | np.integer):
                    number = int(block)
                else:
                    coords = (*map(operator.index, block), 0, 0)[: max(len(block), 3)]
                    number = int(np.ravel_multi_index(coords, self.shape, order="F"))
            except (TypeError, ValueError):
                number = -1
            if not 0 <= number < math.prod(self.shape):
                raise InputError(
                    f"{block!r} is not a block of {self.program.name}, whose grid is {self.shape}"
                )
            numbers.append(number // self.program.cluster)
        return Selection(np.array(list(dict.fromkeys(numbers)), np.int64))

    def seconds(self) -> float:
        """To run it whole."""
        if not self.clusters:
            return 0.0
        spread = self.blocks(np.linspace(0, self.clusters - 1, min(self.clusters, 17)).astype(np.int64))
        batch = min(batch_size(self.program), self.clusters)
        return self.survey.seconds(spread, None, batch) * math.prod(self.shape)

    def region(self, tensor: str, writes: bool, chosen: Selection, threads: Sequence[int]) -> Boxes | None:
        trips = None if chosen.trips is None else np.repeat(chosen.trips, self.program.cluster)
        return self.survey.region(tensor, writes, self.blocks(chosen.clusters), trips, threads)

    def candidates(self) -> Selection:
        """Every tile, or in a huge grid those at both ends."""
        half = _MOST_CANDIDATES // 2
        clusters = np.r_[0 : min(half, self.clusters), max(half, self.clusters - half) : self.clusters]
        if not self.survey.tile_loops:
            return Selection(clusters)
        counts = self.survey.trip_counts(self.blocks(clusters)).reshape(len(clusters), -1).max(axis=1)
        most, half = int(counts.max()), max(half // len(clusters), 1)
        trips = np.r_[0 : min(half, most), max(half, most - half) : most]
        trip, cluster = np.nonzero(trips[:, None] < counts)
        return Selection(clusters[cluster], trips[trip]) if len(trip) else Selection(clusters)

    def reaching(self, writes: bool, wanted: Mapping[str, Sequence[Boxes]]) -> Selection:
        """The clusters that read, or write, inside any of the boxes `wanted` of each tensor."""
        kept = []
        for first in range(0, self.clusters, _CHUNK):
            chosen = Selection(np.arange(first, min(first + _CHUNK, self.clusters)))
            meets = np.zeros(len(chosen.clusters) * self.program.cluster, np.bool_)
            for tensor, regions in wanted.items():
                own = self.region(tensor, writes, chosen, (0, self.program.threads - 1))
                if own is None:
                    continue
                for region in regions:
                    for box in np.unique(np.concatenate([region.low, region.high]), axis=1).T:
                        low, high = box.reshape(2, -1, 1)
                        meets |= ((own.low <= high) & (low <= own.high)).all(axis=0)
            kept.append(chosen.clusters[meets.reshape(len(chosen.clusters), -1).any(axis=1)])
        return Selection(np.concatenate(kept), supplies=writes)


def _interesting(corners: Array) -> Iterator[int]:
    """Columns of `corners`, most telling first: the far corner, the near one, the edges, a spread."""
    order = np.lexsort(corners[::-1])
    yield from (int(order[-1]), int(order[0]))
    for axis in range(len(corners))[::-1]:
        yield int(order[corners[axis, order].argmax()])
    golden = (5**0.5 - 1) / 2
    for i in range(1, _MOST_TILES + 1):
        yield int(order[int(i * golden % 1 * len(order))])


def _sample(grid: Grid, later: Sequence[Grid], memories: Mapping[str, GlobalMemory]) -> Selection:
    candidates, size = grid.candidates(), grid.program.cluster
    corners = np.arange(len(candidates.clusters))[None]
    for tensor in grid.program.written[:1]:
        written = grid.region(tensor, True, candidates, (0,))
        assert written is not None
        corners = (written.low + written.high)[:, ::size]  # boxes ignore guards, and so may share one end
        for reader in later:  # tiles that differ only along an axis that one thread sums go together
            read = reader.region(tensor, False, Selection(np.array([0])), (0,))
            if read is not None:
                corners[read.high[:, 0] - read.low[:, 0] + 1 >= memories[tensor].shape] = 0

    def selection(picked: Array) -> Selection:
        return Selection(
            candidates.clusters[picked], None if candidates.trips is None else candidates.trips[picked]
        )

    picks = list(_interesting(corners))
    if candidates.trips is not None:  # a block's next tile, which finds the ring as the last one left it
        follows = (candidates.clusters == candidates.clusters[picks[1]]) & (candidates.trips > 0)
        picks[4:4] = follows.nonzero()[0][:1].tolist()
    taken, tiles = np.zeros(len(candidates.clusters), np.bool_), 0
    for pick in picks:
        if taken[pick] or tiles == _MOST_TILES:
            continue
        more = taken | (corners == corners[:, pick : pick + 1]).all(axis=0)
        chosen = selection(more)
        trips = None if chosen.trips is None else np.repeat(chosen.trips, size)
        batch = 1 if trips is not None else min(batch_size(grid.program), len(chosen.clusters))
        blocks = grid.blocks(chosen.clusters)
        # The corners and that next tile are worth more time than the spread.
        budget = _WHOLE_LIMIT if tiles <= 4 else _SAMPLE_BUDGET
        if tiles and grid.survey.seconds(blocks, trips, batch) * len(blocks) > budget:
            break
        taken, tiles = more, tiles + 1
    return selection(taken)


def _can_be_sampled(module: Module) -> bool:
    """Not where other blocks add to an element, nor where what they leave unwritten could become an index."""
    computed: set[str] = set()
    for program in module.programs:
        kinds = set(map(type, all_statements(program.body)))
        reads_results = not computed.isdisjoint(tensor.name for tensor in program.tensors)
        if summed_tensors(program) or (Index in kinds and reads_results):
            return False
        computed.update(program.written)
    return True


def summed_tensors(program: Program) -> set[str]:
    targets = (each.target.buffer for each in all_statements(program.body) if isinstance(each, Atomic))
    return {target.name for target in targets if isinstance(target, Tensor)}


def select(
    module: Module,
    grids: Sequence[Grid],
    memories: Mapping[str, GlobalMemory],
    blocks: Blocks | Mapping[str, Blocks] | None,
    sample: bool,
) -> list[Selection | None]:
    """What to run of each program. None is all of it."""
    chosen: list[Selection | None] = [None] * len(grids)
    sample = sample and _can_be_sampled(module)
    if blocks is None and not sample:
        return chosen
    seconds = [grid.seconds() for grid in grids]
    elementwise = [is_elementwise(grid.program) for grid in grids]
    main = max(range(len(grids)), key=lambda i: (not elementwise[i], seconds[i]))
    if isinstance(blocks, Mapping):
        names = [program.name for program in module.programs]
        for name, named in blocks.items():
            if name not in names:
                raise unknown_name("program", name, names)
            chosen[names.index(name)] = grids[names.index(name)].named(named)
    elif blocks is not None:
        chosen[main] = grids[main].named(blocks)
    if not sample or sum(seconds[i] for i, each in enumerate(chosen) if each is None) <= _WHOLE_LIMIT:
        return chosen
    if chosen[main] is None:
        chosen[main] = _sample(grids[main], grids[main + 1 :], memories)

    def reached(others: Sequence[int], tensor: str, writes: bool) -> list[Boxes] | None:
        """None if a program that runs whole reaches the tensor."""
        regions = []
        for j in others:
            selection = chosen[j]
            if tensor in (each.name for each in grids[j].program.tensors):
                if selection is None:
                    return None
                threads = grids[j].program.threads
                sampled = (0, threads - 1) if elementwise[j] else range(threads)
                if len(selection.clusters):
                    regions.append(grids[j].region(tensor, writes, selection, sampled))
        return [region for region in regions if region is not None]

    for i in (*range(main - 1, -1, -1), *range(main + 1, len(grids))):
        if chosen[i] is not None or not elementwise[i]:
            continue
        program, supplies = grids[i].program, i < main
        tensors = program.written if supplies else grids[main].program.written
        wanted = {
            name: reached(range(i + 1, main + 1) if supplies else [main], name, not supplies)
            for name in tensors
        }
        if all(regions is not None for regions in wanted.values()):
            chosen[i] = grids[i].reaching(supplies, {name: regions or () for name, regions in wanted.items()})
    return chosen
