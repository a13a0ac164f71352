"""Idioms of loaded indices and conditions, atomics and scalars. Each adds statements to a `Draft`."""

from functools import partial

from tileproof.ir import apply, choose, maximum, minimum, shuffle_down, shuffle_idx, shuffle_up
from tileproof.planner.ir.statements import ATOMICS


def _index_below(d, end, *coords, shape):
    """A loaded index, and the condition under which it is from 0 to `end - 1`."""
    k, how = d.k, d.pick("declared", "guarded", "clamped", "masked")
    values = (d.right(0, -1), d.right(end - 1, end)) if how == "declared" else None
    value = k.read(d.input(*shape, dtype="i32", values=values)[coords])
    if how == "masked":
        value = d.right(value & 3, value % 4, value & 7, value >> 29)
    stated = (0, d.near(3)) if how == "masked" and d.pick(True, False) else None
    at = k.index(value, d.name("at"), stated)
    if how == "clamped":
        return minimum(maximum(at, d.right(0, -1)), d.right(end - 1, end)), True
    return at, how == "declared" or (d.right(at >= 0, True) & d.right(at < end, at <= end))


def gather(d):
    """From a table in global memory, or from its copy in shared memory."""
    k, staged = d.k, d.pick(True, False)
    table = source = d.input(d.threads if staged else d.n + 3)
    if staged:
        table = d.shared(d.threads)
        k.copy(table[k.thread], source[d.right(k.thread, k.thread + 1)])
        d.surely(k.barrier)
    at, inside = _index_below(d, table.shape[0], d.block, k.thread, shape=(d.blocks, d.threads))
    d.read(table[at], inside)


def scatter(d):
    """Each thread writes a loaded place in a row of its own."""
    k, rows = d.k, d.shared(d.threads, 4)
    with k.unrolled(d.name("j"), d.count(4)) as j:
        k.write(rows[k.thread, j], 0.0)
    at, inside = _index_below(d, 4, k.thread, shape=(d.threads,))
    k.write(rows[d.right(k.thread, k.lane, 0), at], k.scalar(d.name("alpha")), inside)
    d.surely(k.barrier)
    d.read(rows[d.other_thread(d.threads), at], inside)


def _add(d, address, guard):
    k = d.k
    if d.right(True, False):
        operation = d.pick(*(name for name, dtypes in ATOMICS.items() if address.buffer.dtype in dtypes))
        k.atomic(operation, address, 1, guard, 0 if operation == "compare_swap" else None)
    else:
        with k.when(guard):
            k.write(address, k.read(address) + 1)


def histogram(d):
    """Counts in shared memory, for the block or for each warp, and then adds to a global total."""
    k, by_warp = d.k, d.pick(True, False)
    bins = d.shared(d.warps, 8, dtype=d.pick("i32", "u32", "f32"))
    out = d.output(8, dtype=d.pick("i32", "f32"), zeroed=d.right(True, False))
    meet, mine = k.warp_barrier if by_warp else k.barrier, k.warp if by_warp else 0
    k.write(bins[k.warp, k.lane % 8], 0, k.lane < d.near(8))
    d.surely(meet)
    with d.loop(d.trips()) as i:
        at, inside = _index_below(d, 8, i, k.thread, shape=(d.n + 2, d.threads))
        _add(d, bins[d.right(mine, 0), at], inside)
    d.surely(meet)
    with k.when(k.lane < 8):
        d.use(k.read(bins[mine, k.lane]).to("f32"))
        _add(d, out[k.lane], True)


def compaction(d):
    """Threads whose value passes a test take the next place in a list. Which place is not followed."""
    k, count = d.k, d.shared(1, dtype="i32")
    k.write(count[0], 0, k.thread == d.pick(0, 5))
    d.surely(k.barrier)
    with k.when(k.read(d.input(d.threads)[k.thread]) > 0.25):
        place = k.index(k.atomic("add", count[0], 1), d.name("place"))
        d.read(d.input(d.threads)[place], (place >= 0) & (place < d.threads))
    d.surely(k.barrier)
    d.use(k.read(count[0]).to("f32"))


def ragged_rows(d):
    """A loop with barriers, whose length is loaded."""
    k, tile = d.k, d.shared(d.threads)
    lengths = d.input(d.blocks, d.threads, dtype="i32", values=(0, d.right(d.n, d.n + 1)))
    x, source = d.input(d.n, d.threads), d.other_thread(d.threads)
    length = k.index(k.read(lengths[d.block, d.right(0, k.warp, k.thread)]), d.name("length"))
    with d.loop(length) as i:
        d.in_order(
            partial(k.copy, tile[k.thread], x[i, k.thread]),
            partial(d.surely, k.barrier, trip=i),
            partial(d.read, tile[source]),
            partial(d.surely, k.barrier, trip=i),
        )


def owned_rows(d):
    """Tiles that start at loaded rows, and store only those that a table says they own."""
    k, rows, width = d.k, d.n + 6, d.pick(8, 16)
    owners, out = d.input(rows, dtype="i32"), d.output(rows, width, partial=d.right(True, False))
    tiles = d.pick(d.n + 1, 4)
    with d.loop(tiles, start=d.block, step=d.right(d.blocks, 1)) as tile:
        start, inside = _index_below(d, rows, tile, shape=(tiles,))
        row = start + k.thread // width
        with k.when(inside & d.right(row < rows, row <= rows)):
            owner = k.index(k.read(owners[d.right(row, start, 0)]), d.name("owner"))
            mine = d.right(owner == tile, owner >= tile, owner == tile // 2, owner != tile, True)
            k.write(out[row, k.thread % d.right(width, 4)], 1.0, mine)


def flagged_steps(d):
    """Steps with barriers, each taken if a loaded flag or a scalar says so."""
    k, tile, source = d.k, d.shared(d.threads), d.other_thread(d.threads)
    flags, bound = d.input(d.n + 2, d.threads, dtype=d.pick("i32", "f32")), k.scalar(d.name("alpha"))
    with d.loop(d.pick(d.trips(), k.scalar(d.n))) as i:

        def flag(step):
            value = k.read(flags[step, d.right(0, k.warp, k.thread)])
            return value > bound if flags.dtype == "f32" else value % 3 == 1

        with k.when(flag(i)):
            k.write(tile[k.thread], apply("sqrt", bound * bound))
            d.surely(k.barrier, trip=i)
        with k.when(flag(d.right(i, 0))):
            d.read(tile[source])
            d.surely(k.barrier, trip=i)


def warp_scan(d):
    """Shuffles of every kind, one of which carries an index."""
    k = d.k
    value = k.read(d.input(d.threads, dtype="i32", values=(0, 3))[k.thread])
    with k.when(d.right(True, value > 0, k.lane > 0, shuffle_idx(value, 0) > 0)):
        value = value + choose(k.lane >= 1, shuffle_up(value, 1), 0)
        value = shuffle_down(value, k.warp + 1) << d.right(1, 2)
        d.read(d.input(d.near(13))[k.index(shuffle_idx(value, d.pick(31, k.lane // 2)), d.name("at"))])
