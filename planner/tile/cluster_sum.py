"""Split-K inside a cluster: its blocks exchange their sums, and each adds up and finishes a share of the tile."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from tileproof.constraints.expr import Expr, implies, lift, maximum, round_up, select
from tileproof.constraints.layout import Digit, Layout
from tileproof.constraints.rule import Part, Rule
from tileproof.planner.ir.memory import MBARRIER_BYTES, Address, Fragment
from tileproof.planner.ir.program import WARP
from tileproof.planner.tile.cost import Work
from tileproof.planner.tile.epilogue import PARTIAL_BYTES
from tileproof.planner.tile.fragments import Accumulator
from tileproof.planner.tile.pointwise import widened
from tileproof.planner.tile.program import TilePart
from tileproof.planner.tile.tiles import CHUNK_BYTES

_VECTOR = CHUNK_BYTES // PARTIAL_BYTES


def _cut(layout: Layout, pieces: int) -> tuple[Layout, Layout, Layout]:
    """Cuts a thread's registers into equal pieces, along the outermost digits that divide.

    Gives the layout of one piece, the corner of each, and as a column the register at (piece, place in it).
    """
    kept, apart, inner, outer, weight = [], [], [], [], layout.registers
    for digit in layout.register[::-1]:
        count = math.gcd(digit.extent, pieces)
        extent, pieces, weight = digit.extent // count, pieces // count, weight // digit.extent
        kept.append(Digit(extent, digit.row, digit.col))
        apart.append(Digit(count, digit.row * extent, digit.col * extent))
        inner.append(Digit(extent, col=weight))
        outer.append(Digit(count, col=weight * extent))
    return (
        Layout(layout.lane, tuple(kept[::-1])),
        Layout((), tuple(apart[::-1])),
        Layout(tuple(outer[::-1]), tuple(inner[::-1])),
    )


@dataclass(eq=False)
class ClusterSum(TilePart):
    """Each warp cuts its sums into pieces, and sends each to the same warp of the block that finishes it.

    Where there are fewer pieces than blocks, the warps form teams, and each team has blocks of its own.
    """

    split_k: Expr
    tile_results: Expr
    warp_results: Expr
    sums: int
    """How many accumulators a tile has."""

    def __post_init__(self) -> None:
        super().__post_init__()
        t, self.blocks = self.t, self.t.cluster_k
        self.when, evenly = self.blocks > 1, self.tile_results % (self.blocks * (WARP * _VECTOR)) == 0
        held = select(
            evenly, self.tile_results, round_up(t.roles.consumer_warps, self.blocks) * self.warp_results
        )
        held = maximum(held, self.tile_results)  # no more, but the solver knows it sooner
        self.nbytes = select(self.when, held * (PARTIAL_BYTES * self.sums), 0)
        barrier = Part("their barrier", select(self.when, MBARRIER_BYTES, 0))
        t.shared = t.shared.then("inbox", Part("sums from the cluster", self.nbytes), CHUNK_BYTES)
        t.shared = t.shared.then("inbox_barrier", barrier, MBARRIER_BYTES)
        self._offsets = [region.offset for region in t.shared.regions[-2:]]

    def rules(self) -> Iterator[Rule]:
        sentence = "A cluster adds all the slices of K or none: `cluster_k` is `split_k` or 1."
        holds = implies(self.when, self.blocks == self.split_k)
        yield Rule("cluster_k_slices", "lowering", sentence, holds, definition=True)

    def work(self) -> Work:
        return Work(exchanged_bytes=self.nbytes)

    @contextmanager
    def scattered(self, sums: Sequence[Accumulator], own: Expr) -> Iterator[list[Accumulator]]:
        """Sends the sums of slice `own`. The warps that finish a piece enter, with registers for `add_into`."""
        k, t, first = self.k, self.t, sums[0]
        blocks, warps, sharers = int(self.blocks), int(t.roles.consumer_warps), int(t.cluster)
        pieces = math.gcd(first.layout.registers // _VECTOR, blocks)
        teams, (layout, corners, places) = blocks // pieces, _cut(first.layout, pieces)
        dtype, warp, team = "i32" if first.array.dtype == "i32" else "f32", k.warp % warps, own // pieces
        shape = (blocks, len(sums), -(-warps // teams), layout.registers // _VECTOR, WARP * _VECTOR)
        self._inbox = k.shared(t.unique("inbox"), dtype, shape, offset=int(self._offsets[0]))
        self._full, self._row = (
            k.mbarriers(t.unique("inbox_full"), 1, 1, int(self._offsets[1])),
            warp // teams,
        )
        with k.when(k.thread == 0):
            each = (blocks - 1) * len(sums) * layout.registers * WARP * PARTIAL_BYTES
            k.arrive(self._full, expect_bytes=(warps + teams - 1 - team) // teams * each)
        with k.unrolled("piece", pieces) as piece:
            owner = k.let("owner", warp % teams * pieces + piece)
            rank = owner * sharers + k.cluster_rank % sharers
            with k.when(owner != own):
                self._put(sums, own, partial(places, piece), partial(k.send, rank=rank, signal=self._full))
            with k.when(owner == own):
                self._put(sums, own, partial(places, piece), k.store)
        with k.when(warp % teams == team):
            down, across = corners(0, own % pieces)
            row, col = k.let("piece_row", first.row + down), k.let("piece_col", first.col + across)
            arrays = (k.registers("total", dtype, layout.registers) for _ in sums)
            yield [replace(first, array=array, layout=layout, row=row, col=col) for array in arrays]

    def _put(
        self,
        sums: Sequence[Accumulator],
        own: Expr,
        place: Callable[[Expr], tuple[Expr, Expr]],
        write: Callable[[Address, Fragment], None],
    ) -> None:
        k, inbox = self.k, self._inbox
        for number, acc in enumerate(sums):
            with k.unrolled("i", int(inbox.shape[-2]) * _VECTOR, step=_VECTOR) as i:
                held = k.registers("sent", inbox.dtype, _VECTOR)
                with k.unrolled("e", _VECTOR) as e:
                    held[e] = widened(acc)(place(i + e)[1])
                write(self._at(own, number, i), held.part())

    def add_into(self, totals: Sequence[Accumulator]) -> None:
        """Adds the slices in order, so that the result is the same on every run."""
        k = self.k
        k.wait(self._full, 0, 0)
        for number, total in enumerate(acc.array for acc in totals):
            with k.unrolled("i", len(total), step=_VECTOR) as i:
                k.load(total.part(i, _VECTOR), self._at(lift(0), number, i))
                with k.unrolled("slice", int(self.blocks), start=1) as sender:
                    more = k.registers("more", total.dtype, _VECTOR)
                    k.load(more.part(), self._at(sender, number, i))
                    with k.unrolled("e", _VECTOR) as e:
                        total[i + e] = total[i + e] + more[e]

    def _at(self, sender: Expr, number: int, register: Expr) -> Address:
        return self._inbox[sender, number, self._row, register // _VECTOR, self.k.lane * _VECTOR]
