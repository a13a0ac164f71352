"""The product by fma, for exact f32: each thread computes a small tile, as the compute stage's binding says."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from tileproof.constraints.expr import TRUE, Expr, all_of, lift, select, total
from tileproof.constraints.families.banks import by_case
from tileproof.constraints.layout import Digit, Layout
from tileproof.constraints.rule import Rule
from tileproof.planner.ir.builder import RegisterArray
from tileproof.planner.ir.program import WARP
from tileproof.planner.ir.values import apply
from tileproof.planner.tile.bindings import Bindings
from tileproof.planner.tile.cost import Work
from tileproof.planner.tile.fields import known
from tileproof.planner.tile.fragments import Accumulator
from tileproof.planner.tile.lag import Lag
from tileproof.planner.tile.products import TileProduct
from tileproof.planner.tile.tiles import SharedTile

_FLOATS_PER_READ = 4
_DEEPEST_SLICE = 2
_MOST_UNROLLED = 1024  # fmas: many more only fill the instruction cache
_K_MAJOR_SHARE = 12  # a K-major tile adds a twelfth: its values and the sums meet in the register banks


@dataclass(frozen=True, eq=False)
class _Side:
    """A thread's `count` rows of A or columns of B, in runs that alternate with the other threads' runs."""

    tile: SharedTile
    count: int
    thread: Expr
    threads: int

    @property
    def k_major(self) -> bool:
        return bool(known(self.tile.k_major))

    @property
    def width(self) -> int:
        """Floats per read, which a padded row must keep aligned."""
        return math.gcd(_FLOATS_PER_READ, int(self.tile.cols), int(self.tile.padding) // 4)

    @property
    def run(self) -> int:
        return 1 if self.k_major else math.gcd(self.width, self.count)

    def read(self, name: str, slot: Expr, depth: Expr, deep: int) -> RegisterArray:
        """All its values at one K, then all those at the next."""
        k, tile, run = self.tile.k, self.tile, self.run
        held = k.registers(name, "f32", self.count * deep)
        with k.unrolled("i", self.count, step=run) as i:
            mn = i * self.threads + self.thread * run
            if self.k_major:
                along_k = k.registers("along_k", "f32", deep)
                k.load(along_k.part(), tile.at(slot, mn, depth))
            with k.unrolled("e", deep) as e:
                if self.k_major:
                    held[e * self.count + i] = along_k[e]
                else:
                    k.load(held.part(e * self.count + i, run), tile.at(slot, depth + e, mn))
        return held


@dataclass(eq=False)
class FmaProduct(TileProduct):
    bindings: Bindings

    def __post_init__(self) -> None:
        super().__post_init__()
        self.threads = (self.bindings.threads_on("m"), self.bindings.threads_on("n"))
        self.lanes = (self.bindings.lanes_on("m"), self.bindings.lanes_on("n"))
        self.thread_tile = (self.a.extent // self.threads[0], self.b.extent // self.threads[1])

    @property
    def issuers(self) -> Expr:
        return (self.threads[0] // self.lanes[0]) * (self.threads[1] // self.lanes[1])

    @property
    def accumulator_registers(self) -> Expr:
        return self.thread_tile[0] * self.thread_tile[1]

    @property
    def fragment_registers(self) -> Expr:
        deep = select(self.a.k_major | self.b.k_major, _FLOATS_PER_READ, 1)
        return (self.thread_tile[0] + self.thread_tile[1]) * deep

    def rules(self) -> Iterator[Rule]:
        yield from super().rules()
        axes = list(
            zip((self.a.extent, self.b.extent), self.warp_tile, self.threads, self.lanes, strict=True)
        )
        yield Rule(
            "thread_tiles_cover",
            "hardware",
            "The threads along m divide the tile's rows evenly, and those along n its columns.",
            all_of(*(extent % threads == 0 for extent, _, threads, _ in axes)),
        )
        yield Rule(
            "warp_tile_follows_binding",
            "lowering",
            "With fma, a warp tile is the part of the tile that 32 consecutive threads compute.",
            all_of(*(warp * threads == extent * lanes for extent, warp, threads, lanes in axes)),
            definition=True,
        )

    def bank_ways(self, tile: SharedTile) -> Expr:
        """Lanes that read along a row never meet. Those that read different rows may."""
        on_x, on_y = (taken == ("m" if tile is self.a else "n") for taken in self.bindings.bound["compute"])
        on_x, on_y, ways = on_x & (self.bindings.x > 1), on_y & (self.bindings.y > 1), []
        for x, y in ((1, 0), (0, 1), (1, 1)):
            for width in (1, 2, 4, 8, 16, WARP):
                lanes = Layout((Digit(width, row=x), Digit(WARP // width, row=y * width**x)), ())
                case = (on_x == bool(x)) & (on_y == bool(y)) & (self.bindings.lanes_x == width)
                ways.append((case, tile.bank_ways(lanes)))
        return select(tile.k_major, by_case(ways, 1), 1)

    def work(self) -> Work:
        # Each thread reads for itself, but those of a warp share most of it.
        a, b = (tile.nbytes * self.bank_ways(tile) for tile in (self.a, self.b))
        reads = (a * self.threads[1] + b * self.threads[0]) // 4
        # Threads that a guard keeps out leave their lanes idle.
        clocks = self.math_clocks * (self.t.threads // (self.threads[0] * self.threads[1]))
        return Work(
            is_fma=TRUE,
            math_clocks=clocks
            + total(select(x.k_major, clocks // _K_MAJOR_SHARE, 0) for x in (self.a, self.b)),
            shared_bytes=reads,
        )

    def _sides(self) -> list[_Side]:
        return [
            _Side(tile, int(count), self.bindings.thread_on(loop), int(threads))
            for tile, count, loop, threads in zip(
                (self.a, self.b), self.thread_tile, "mn", self.threads, strict=True
            )
        ]

    def accumulator(self, name: str) -> Accumulator:
        rows, cols = self._sides()
        digits = (
            Digit(cols.run, col=1),
            Digit(cols.count // cols.run, col=cols.run * cols.threads),
            Digit(rows.run, row=1),
            Digit(rows.count // rows.run, row=rows.run * rows.threads),
        )
        array = self.k.registers(name, "f32", rows.count * cols.count)
        array.fill(0)
        return Accumulator(array, Layout((), digits), lift(0), rows.thread * rows.run, cols.thread * cols.run)

    @property
    def _deep(self) -> int:
        """The elements of K that are read together."""
        return math.gcd(*(side.width for side in self._sides() if side.k_major)) or 1

    def start_lag(self, acc: Accumulator, spare_registers: int) -> None:
        """It always has one, in the registers that the compiler would else use to read ahead."""
        self._slice = math.gcd(self._deep, _DEEPEST_SLICE)
        rows, cols = (side.count * self._slice for side in self._sides())
        self.lag = Lag(self.k, "f32", (rows, cols), partial(self._add, acc.array))

    def finish(self, acc: Accumulator) -> None:
        super().finish(acc)
        # A wide store would put each sum in the register bank of its value of B, which halves fma's rate.
        self.k.comment("This addition leaves the compiler free to choose the sums' registers.")
        with self.k.unrolled("i", len(acc.array)) as i:
            acc.array[i] = acc.array[i] + 0.0

    def multiply(self, acc: Accumulator, slot: Expr, is_first: Expr) -> None:
        k, (rows, cols), tile_k, deep = self.k, self._sides(), int(self.a.depth), self._deep
        assert self.lag is not None
        most = max(_MOST_UNROLLED // len(acc.array), deep)
        unrolled = max(size for size in range(deep, most + 1, deep) if tile_k % size == 0)
        # Copies queue with the reads from shared memory, so they go last if another stage is under way.
        copies_last = int(self.a.slots) > 2
        if not copies_last:
            self.meanwhile()
        with (
            k.when(self.bindings.active()),
            k.loop("first", tile_k, step=unrolled) as first,
            k.unrolled("depth", unrolled, step=deep) as depth,
        ):
            a, b = (
                rows.read("a_values", slot, first + depth, deep),
                cols.read("b_values", slot, first + depth, deep),
            )
            with k.unrolled("part", deep // self._slice) as part:
                self.lag.push(a, b, part)
        if copies_last:
            self.meanwhile()

    def _add(self, sums: RegisterArray, a: RegisterArray, b: RegisterArray) -> None:
        k, (rows, cols) = self.k, (side.count for side in self._sides())
        with k.unrolled("e", self._slice) as e, k.unrolled("i", rows) as i, k.unrolled("j", cols) as j:
            # To and fro, so that each fma shares an operand with the one before it.
            col = select(i % 2 == 0, j, cols - 1 - j)
            sums[i * cols + col] = apply("fma", a[e * rows + i], b[e * cols + col], sums[i * cols + col])
