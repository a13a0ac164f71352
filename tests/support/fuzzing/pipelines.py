"""Idioms of cp.async, TMA, rings and wgmma. Each adds statements to a `Draft`."""

from contextlib import contextmanager
from functools import partial

from tileproof.ir import MatrixDescriptor, get_instruction, select


def multistage(d):
    """cp.async runs `stages - 1` steps ahead of the reads."""
    k, stages, width, trips = d.k, d.pick(2, 3, 4), d.pick(1, 2, 4), d.trips()
    x, tile = d.input(d.n + 2, d.threads * width), d.shared(stages, d.threads * width)
    zero_fills, source = d.pick(True, False), d.other_thread(d.threads) * width

    def fetch(step):
        target, inside = tile[step % d.count(stages), k.thread * width], step < d.near(trips)
        if zero_fills:
            k.async_copy(
                target, x[step, k.thread * width], 4 * width, select(inside, d.near(4 * width, 4), 0)
            )
        else:
            with k.when(inside):
                k.async_copy(target, x[step, d.near(k.thread * width)], 4 * width)
        d.surely(k.async_commit)

    with k.unrolled(d.name("j"), d.count(stages - 1)) as j:
        fetch(j)
    with d.loop(trips) as i:
        d.in_order(
            partial(d.surely, k.async_wait, d.right(stages - 2, stages - 1), trip=i),
            partial(d.surely, k.barrier, trip=i),
            partial(fetch, i + d.count(stages - 1)),
            partial(d.read, tile[i % stages, source]),
        )
    k.async_wait()


def tma_by_hand(d):
    """One thread loads rows into slots, and all read them; a block barrier frees each slot."""
    k, stages = d.k, d.pick(1, 2, 3)
    (height, options), x = d.pick((1, {}), (2, {"steps": (2, 1)}), (8, {"swizzle": 128})), d.input(d.n, 32)
    rows, nbytes = k.tensor_map(x, (height, 32), **options), 128 * height
    tile = d.shared(stages, d.right(32, 36) * height, align=nbytes)
    full, elected = k.mbarriers(d.name("full"), stages, d.count(1)), d.pick(0, d.threads - 1)
    with d.loop(d.trips()) as i:
        slot = i % stages
        with k.when(d.right(k.thread == elected, k.lane == 0)):
            k.arrive(full, slot, d.near(nbytes, 64))
            k.tma_load(tile[d.right(slot, 0), 0], rows, (i, d.right(0, 1)), full, d.near(slot))
        d.surely(k.wait, full, slot, d.right(i // stages % 2, i % 2, 0, 1), trip=i)
        d.in_order(
            partial(d.read, tile[slot, k.lane]),
            partial(d.surely, k.proxy_fence, trip=i),
            partial(d.surely, k.barrier, trip=i),
        )


def tma_store(d):
    k, stages = d.k, d.pick(1, 2)
    rows = k.tensor_map(d.output(d.blocks, d.n, d.threads), (1, 1, d.count(d.threads, 16)))
    tile = d.shared(stages, d.warps * 32, align=128)

    def elected(action, *args):
        with k.when(k.thread == d.right(0, 1)):
            action(*args)

    k.tma_prefetch(rows, (d.block, k.thread - 1, 0))
    with d.loop(d.near(d.n)) as i:
        d.in_order(
            partial(elected, k.tma_store_wait, d.right(stages - 1, stages)),
            partial(d.surely, k.barrier, trip=i),
            partial(k.write, tile[i % stages, k.thread], k.read(d.input(d.n + 1, d.threads)[i, k.thread])),
            partial(d.surely, k.proxy_fence, trip=i),
            partial(d.surely, k.barrier, trip=i),
            partial(elected, k.tma_store, rows, (d.block, d.near(i), 0), tile[i % stages, 0]),
            partial(elected, k.tma_store_commit),
        )
    d.surely(elected, k.tma_store_wait)


def ring(d):
    """The last warp fills a ring by stores, cp.async or TMA, which a cluster may multicast."""
    k, stages, how = d.k, d.pick(1, 2, 3), d.pick("store", "copy", "tma", "tma")
    consumers, shares = d.warps - 1, d.cluster if how == "tma" else 1
    x, tile = d.input(d.n + 2, 64), d.shared(stages, 64, align=128)
    slots = k.ring(
        d.name("ring"),
        [tile],
        producer_threads=d.count(1 if how == "tma" else 32),
        consumer_warps=d.count(consumers),
        cluster_wide=shares > 1 and d.right(True, False),
    )
    jobs, trips, lags = d.pick(1, 1, 2, d.n // 2), d.trips(), stages > 1 and d.pick(True, False)

    @contextmanager
    def steps():
        with d.loop(jobs), d.loop(d.right(trips, trips + 1, trips - 1, trips + k.cluster_rank)) as i:
            yield i

    def fill(i, slot):
        if how == "tma":
            share, mask = k.cluster_rank * 32 * (shares - 1), d.right(3, 1, 4) if shares > 1 else None
            k.tma_load(
                tile[slot, share], k.tensor_map(x, (1, 64 // shares)), (i, share), slots, multicast=mask
            )
        elif how == "store":
            k.copy(tile[slot, 2 * k.lane], x[i, 2 * k.lane], d.right(2, 1))
        else:
            k.async_copy(tile[slot, 2 * k.lane], x[i, 2 * k.lane], 8)
            k.async_commit()
            d.surely(k.async_wait, trip=i)

    def consume(i):
        slot = k.acquire(slots)
        d.read(tile[d.right(slot, 0, slot + 1, i % stages), 63 - k.lane])
        if how == "tma":
            d.surely(k.proxy_fence, trip=i)

    fills, announced = (
        how != "tma" or d.right(k.lane == 0, k.lane < 2),
        d.near(256, 128) if how == "tma" else 0,
    )
    with d.warps_from(consumers, 1), k.when(fills), steps() as i, k.produce(slots, announced) as slot:
        fill(i, d.right(slot, 0))
    with d.warps_from(0, consumers), d.loop(jobs):
        with d.loop(d.near(trips)) as i:
            d.surely(consume, i, trip=i)
            with k.when(i > d.right(0, 1, -1) if lags else True):
                d.surely(k.release, slots, trip=i)
        with k.when(lags and trips > 0):
            d.surely(k.release, slots)
    if shares > 1:
        d.surely(k.cluster_barrier)


def ring_in_turns(d):
    """Two warps take alternate jobs from a ring that the third fills, and each skips the other's slots."""
    k, stages, trips, jobs = d.k, d.pick(1, 2, 3), d.trips(), d.pick(2, 3, d.n // 2 + 1)
    x, tile, first, _ = d.input(d.n + 2, 32), d.shared(stages, 32), d.barrier_id(), d.barrier_id()
    slots = k.ring(d.name("ring"), [tile], producer_threads=32, consumer_warps=d.count(1))
    with d.warps_from(2, 1), d.loop(jobs), d.loop(trips) as i, k.produce(slots) as slot:
        k.copy(tile[slot, k.lane], x[i, k.lane])
    with d.warps_from(0, 2), d.loop(jobs) as job:
        with k.when(job % 2 != k.warp):
            d.surely(k.skip, slots, d.right(trips, trips + 1, trips + stages, 1), trip=job)
        with k.when(job % 2 == k.warp):
            with k.when(job > 0):
                d.surely(k.barrier, first + k.warp % 2, 64, trip=job)
            with d.loop(d.near(trips)) as i:
                d.read(tile[k.acquire(slots), 31 - k.lane])
                d.surely(k.release, slots, trip=i)
            with k.when(job + d.right(1, 2) < jobs):
                k.barrier(first + (k.warp + 1) % 2, 64, wait=False)


def warpgroup_product(d):
    """wgmma on an operand that the threads write, with one group in flight or none."""
    k, wgmma, pending = d.k, get_instruction("wgmma_64x8x16", "f16"), d.pick(0, 1)
    x, tile = d.input(128, 8, dtype="f16"), d.shared(pending + 1, 1024, dtype="f16", align=1024)
    acc, held = k.registers(d.name("acc"), "f32", 4), k.registers(d.name("held"), "f16", 8)
    layout, from_registers = d.pick((128, 256, 0), (128, 256, 0, False), (16, 256, 32)), d.pick(True, False)
    d.surely(held.fill, 0)
    with d.loop(d.n) as i:
        operand = MatrixDescriptor(tile[i % (pending + 1), d.right(0, 4, 8)], *layout)
        d.in_order(
            partial(k.copy, tile[i % (pending + 1), 8 * k.thread], x[k.thread % 128, 0], 8),
            partial(d.surely, k.proxy_fence, trip=i),
            partial(d.surely, k.barrier, trip=i),
        )
        d.surely(k.wgmma_fence, acc, held)
        k.wgmma(wgmma, acc.part(), held.part() if from_registers else operand, operand, d.right(i > 0, True))
        d.surely(k.wgmma_commit, trip=i)
        d.in_order(
            partial(k.wgmma_wait, d.right(pending, pending + 1), acc), partial(d.surely, k.barrier, trip=i)
        )
    d.surely(k.wgmma_wait, 0, acc)
    d.use(acc[0])
