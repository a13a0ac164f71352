"""A kernel being written at random, by an author who knows what is right and may slip."""

import math
import random
from contextlib import contextmanager
from itertools import count

import tileproof as tp
from tileproof.ir import ceil_div, size


class Draft:
    """Everything that a thread reads goes into `total`, so that poison reaches an output.

    `slips` numbers the calls of `right` that go wrong. They draw on a generator of their own, so that the rest
    of the kernel is the same with and without them.
    """

    def __init__(self, seed, slips=()):
        self.rng, self._erring = random.Random(seed), random.Random(~seed)
        self.slips, self.chances, self.idioms = slips, 0, []
        self._numbers, self._barrier_ids = count(), count(1)
        self._free = 0, 0

    def launch(self, threads, cluster, registers=None):
        """`n` is given at launch. Mostly its whole range is simulated; a wide one needs the inductive proof."""
        self.n = size("n", self.pick(1, 1, 2), self.pick(3, 3, 4, 5, 5000))
        self.threads, self.cluster, self.warps = threads, cluster, -(-threads // 32)
        more = self.pick(1, 1, 1, 2, ceil_div(self.n, 3))
        grid = self.pick(*[(more * cluster, 1, 1)] * 2, (cluster, more, 1), (cluster, 1, more))
        block = self.pick(threads, threads, (16, threads // 16), (8, 2, threads // 16))
        options = {"cluster": cluster, "registers": registers, "dependent_launch": self.pick(False, True)}
        k = self.k = tp.KernelBuilder("random", grid, block, **options)
        self.blocks, self.block = more * cluster, k.block_x + (k.block_y + k.block_z) * cluster
        k.input("like", "f32", self.n)
        self.total = k.registers("total", "f32")
        self.total[0] = 0.0

    def finish(self):
        k = self.k
        k.write(k.output("totals", "f32", (self.blocks, self.threads))[self.block, k.thread], self.total[0])

    def pick(self, *options):
        return self.rng.choice(options)

    def right(self, value, *wrong):
        self.chances += 1
        return self._erring.choice(wrong) if self.chances - 1 in self.slips else value

    def near(self, value, by=1):
        return self.right(value, value + by, value - by)

    def count(self, value, by=1):
        """Like `near`, but never under `by`."""
        return self.right(value, value + by, *[value - by] * (value > by))

    def surely(self, action, *args, trip=None):
        """A step that is needed. A slip leaves it out: always, or for some threads, blocks, sizes or trips."""
        k = self.k
        sometimes = [False, False, False, k.warp > 0, k.lane > 0, self.block == 0, self.n != 3]
        sometimes += [] if trip is None else [trip > 0, trip < 2, trip % 2 == 0, trip + 1 < self.n, trip != 3]
        with k.when(self.right(True, *sometimes)):
            action(*args)

    def in_order(self, *steps):
        at = self.right(None, *range(len(steps) - 1))
        for step in steps if at is None else (*steps[:at], steps[at + 1], steps[at], *steps[at + 2 :]):
            step()

    def name(self, stem):
        return f"{stem}_{next(self._numbers)}"

    def barrier_id(self):
        return next(self._barrier_ids)

    def input(self, *shape, dtype="f32", **options):
        return self.k.input(self.name("x"), dtype, shape, index_bits=self.pick(32, 32, 64), **options)

    def output(self, *shape, dtype="f32", **options):
        return self.k.output(self.name("y"), dtype, shape, **options)

    def shared(self, *shape, dtype="f32", align=16):
        """It may take over the bytes of the idiom before, once all are done with them."""
        k, (offset, nbytes) = self.k, self._free
        if math.prod(shape) * 4 <= nbytes and offset % align == 0:
            self._free = 0, 0
            self.surely(k.proxy_fence)
            self.surely(k.cluster_barrier if self.cluster > 1 else k.barrier)
            return k.shared(self.name("tile"), dtype, shape, offset=offset)
        buffer = k.shared(
            self.name("tile"), dtype, shape, align=self.right(align, 4) if align > 16 else align
        )
        self._free = buffer.offset, int(buffer.nbytes)
        return buffer

    def trips(self):
        """The same for the blocks of a cluster, and at most `n + 2`."""
        n = self.n
        return self.pick(n, n, n, n - 1, n + 2, 2, 3, (n + self.block // self.cluster) % 4)

    def loop(self, stop, **options):
        return self.k.loop(self.name("i"), stop, **options)

    @contextmanager
    def warps_from(self, first, warps):
        k = self.k
        with self.pick(
            k.role(self.name("role"), first, warps), k.when((k.warp >= first) & (k.warp < first + warps))
        ):
            yield
        k.comment("Adjacent roles would be alternatives.")

    def use(self, value):
        self.total[0] = self.total[0] + value

    def read(self, address, guard=True):
        self.use(self.k.read(address, guard))

    def other_thread(self, group):
        """A permutation of the threads, within each aligned `group` of them."""
        thread = self.k.thread
        base, inside = thread // group * group, thread % group
        return base + self.pick(
            group - 1 - inside, (inside + 1) % group, (inside * 5 + 3) % group, inside ^ 1
        )
