"""Idioms of the blocks of a cluster. Each adds statements to a `Draft`."""

from functools import partial


def remote_arrivals(d):
    """The blocks of a cluster take turns, each arriving on the other's mbarrier."""
    k = d.k
    turns = k.mbarriers(d.name("turns"), 2, d.count(1))
    with k.when(k.thread == 0), d.loop(d.right(d.n, d.n + k.cluster_rank)) as i:
        index = d.right(i % 2, 0)
        d.in_order(
            partial(k.arrive, turns, index, rank=d.right(1 - k.cluster_rank, 0, k.cluster_rank + 1)),
            partial(d.surely, k.wait, turns, index, d.right(i // 2 % 2, i % 2), trip=i),
        )
    d.surely(k.cluster_barrier)


def passing(d):
    """Each block sends rows to the other, which frees them by an arrival or at a cluster barrier."""
    k, width, by_arrival = d.k, d.pick(1, 2, 4), d.pick(True, False)
    inbox, row = d.shared(d.threads, d.right(width, 5)), k.registers(d.name("row"), "f32", width)
    full, free = k.mbarriers(d.name("full"), 1, 1), k.mbarriers(d.name("free"), 1, d.count(d.threads))
    other = d.right(1 - k.cluster_rank, 0, k.cluster_rank + 1)
    d.surely(row.fill, 1.0)
    with d.loop(d.trips()) as i:
        with k.when(k.thread == 0):
            k.arrive(full, expect_bytes=d.near(4 * width * d.threads, 4))
        place = inbox[d.right(k.thread, k.thread // 2, k.thread + 1), 0]
        d.in_order(
            partial(d.surely, k.send, place, row.part(), other, full, trip=i),
            partial(d.surely, k.wait, full, 0, d.right(i % 2, 0), trip=i),
            partial(d.read, inbox[d.other_thread(d.threads), width - 1]),
            partial(k.arrive, free, rank=other) if by_arrival else partial(d.surely, k.cluster_barrier),
        )
        if by_arrival:
            d.surely(k.wait, free, 0, i % 2, trip=i)


def divided_sum(d):
    """Each block sends a share of its sums to each, and stores its own share of the cluster's tile."""
    k, rank, tile = d.k, d.k.cluster_rank, d.block // 2
    inbox, full = d.shared(2, d.threads), k.mbarriers(d.name("full"), 1, d.count(1))
    out, sums = d.output(d.blocks // 2, 2 * d.threads - d.pick(0, 5)), k.registers(d.name("sums"), "f32", 2)
    sums.fill(1.0)
    with k.when(k.thread == 0):
        k.arrive(full, expect_bytes=d.near(8 * d.threads, 4 * d.threads))
    with k.unrolled(d.name("j"), d.count(2)) as j:
        k.send(inbox[d.right(rank, 0, j), k.thread], sums.part(j, 1), d.right(j, rank), full)
    d.surely(k.wait, full, 0, 0)
    at = d.right(rank, 0, rank + 1) * d.count(d.threads) + k.thread
    total = k.read(inbox[0, k.thread]) + k.read(inbox[1, k.thread])
    k.write(out[d.right(tile, 0), at], total, at < d.near(out.shape[1]))
    d.surely(k.cluster_barrier)
