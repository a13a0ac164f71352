"""Idioms of loads, stores, barriers and warp instructions. Each adds statements to a `Draft`."""

from functools import partial

from tileproof.ir import ceil_div, choose, get_instruction, shuffle, tensor


def strided_copy(d):
    """A grid-stride loop over a ragged length, by vectors or elements."""
    k, width = d.k, d.pick(1, 1, 2, 4)
    length = d.n * d.pick(7, 24, 50) * width
    x, out = d.input(length), d.output(length)
    me, step = d.block * d.count(d.threads) + k.thread, d.blocks * d.count(d.threads)
    if d.pick(True, False):
        with d.loop(d.near(length, width), start=me * width, step=step * width) as i:
            k.copy(out[i], x[d.near(i)], width)
        return
    with d.loop(d.right(ceil_div(length, step * width), length // (step * width))) as trip:
        i = k.let(d.name("at"), (trip * step + me) * width)
        with k.when(d.right(i < length, i <= length, i + width < length)):
            held = k.registers(d.name("held"), "f32", width).part()
            k.load(held, x[i], d.right(True, k.lane > 0))
            k.store(out[i], held, d.right(True, k.lane > 0))


def two_passes(d):
    """Each thread reads back from a workspace what it wrote there."""
    k, trips = d.k, d.trips()
    scratch = k.use(tensor(d.name("scratch"), "f32", (d.blocks, d.n + 2, d.threads), role="workspace"))
    with d.loop(d.near(trips)) as i:
        k.write(scratch[d.right(d.block, 0), i, d.right(k.thread, k.lane)], 1.0)
    with d.loop(trips) as i:
        d.read(scratch[d.block, d.near(i), k.thread])


def transpose(d):
    k, rows = d.k, d.threads // 16
    pitch, tile = d.near(d.n * 3) + d.pick(0, 1), d.shared(rows, d.pick(16, 17))
    x = d.input(d.blocks, d.n * 3, 16, strides=d.pick(None, (d.n * 60, 20, 1)))
    out = d.output(d.blocks, 16, d.n * 3, strides=(16 * pitch, pitch, 1))
    with d.loop(d.n * 3, step=d.count(rows)) as top:
        row, col = k.thread // 16, k.thread % 16
        k.copy(tile[row, col], x[d.block, top + row, col], guard=top + row < d.near(d.n * 3))
        d.surely(k.barrier, trip=top)
        row, col = k.thread % rows, k.thread // d.count(rows)
        with k.when(top + row < d.near(d.n * 3)):
            k.copy(out[d.block, col, top + row], tile[row, col])
        d.surely(k.barrier, trip=top)


def _meeting(d):
    """A way for groups of threads to wait for each other once a trip, and the size of those groups."""
    k, whole = d.k, d.warps * 32
    ways = ["block", "named", "mbarrier", *["cluster"] * (d.cluster > 1)]
    match d.pick(*ways, *["warp"] * (d.threads == whole), *["pairs"] * (d.threads % 64 == 0)):
        case "block":
            return lambda trip: k.barrier(), d.threads
        case "cluster":
            return lambda trip: k.cluster_barrier(), d.threads
        case "warp":
            return lambda trip: k.warp_barrier(), d.right(32, d.threads)
        case "named":
            number = d.barrier_id()
            return lambda trip: k.barrier(number, d.count(whole, 32)), d.threads
        case "pairs":
            number = d.right(8 + k.warp // 2, 8 + k.warp % 2, 8, 8 + k.lane // 16, 15 + k.warp // 2)
            return lambda trip: k.barrier(number, 64), 64
    by_warp = d.pick(True, False)
    ready = k.mbarriers(d.name("ready"), 1, d.count(d.warps if by_warp else d.threads))

    def meet(trip):
        if by_warp:
            d.surely(k.warp_barrier)
        with k.when(k.lane == 0 if by_warp else True):
            k.arrive(ready)
        k.wait(ready, 0, d.right(trip % 2, 0, (trip + 1) % 2, trip // 2 % 2))

    return meet, d.threads


def exchange(d):
    """Threads swap values through one buffer and two meetings, or through two buffers and one."""
    k, slots = d.k, d.pick(1, 2)
    tile, (meet, group), (again, other) = d.shared(slots, d.threads), _meeting(d), _meeting(d)
    source = d.other_thread(min(group, other) if slots == 1 else group)
    with d.loop(d.trips()) as i:
        slot = d.right(i % slots, 0, i // 2 % slots)
        d.in_order(
            partial(k.write, tile[slot, d.right(k.thread, k.lane, k.thread + 1)], 1.0),
            partial(d.surely, meet, i, trip=i),
            partial(d.read, tile[slot, source]),
        )
        if slots == 1:
            d.surely(again, i, trip=i)


def hand_over(d):
    """The first warp feeds the second through one buffer, with barriers that one side only arrives at."""
    k, tile, full, empty, trips = d.k, d.shared(32), d.barrier_id(), d.barrier_id(), d.trips()
    with d.warps_from(0, 1), d.loop(trips) as i:
        with k.when(d.right(i > 0, i > 1, True)):
            k.barrier(empty, 64)
        d.in_order(partial(k.write, tile[k.lane], 1.0), partial(d.surely, k.barrier, full, 64, False, trip=i))
    with d.warps_from(1, 1), d.loop(d.near(trips)) as i:
        k.barrier(d.right(full, empty), d.count(64, 32))
        d.read(tile[31 - k.lane])
        with k.when(i + 1 < d.near(trips)):
            k.barrier(empty, 64, wait=False)


def reduction(d):
    """A tree in shared memory, then a butterfly in the first warp."""
    k, tile, width = d.k, d.shared(256), 1 << (d.threads - 1).bit_length()
    k.write(tile[k.thread], 1.0, d.right(True, k.thread > 0))
    while width > 32:
        d.surely(k.barrier)
        width //= 2
        with k.when((k.thread < d.near(width)) & (k.thread + width < d.near(d.threads))):
            k.write(tile[k.thread], k.read(tile[k.thread]) + k.read(tile[k.thread + width]))
    with k.when(k.thread < d.right(32, 16, 33)):
        part = k.registers(d.name("part"), "f32")
        with k.when(d.right(True, k.lane < 31, d.n > 1)):
            part[0] = k.read(tile[k.thread])
        for mask in (16, 1):
            part[0] = part[0] + choose(k.lane < d.pick(8, 32), shuffle(part[0], mask), 0.0)
        d.use(part[0])


def register_tile(d):
    k, count = d.k, d.pick(2, 4)
    x, held = d.input(d.n + 2, d.threads, count), k.registers(d.name("held"), "f32", count)
    with d.loop(d.right(d.n, d.n - 1)) as i, k.unrolled(d.name("j"), d.count(count // 2)) as j:
        k.load(held.part(d.near(2 * j), 2), x[i, k.thread, d.near(2 * j)])
    with k.unrolled(d.name("j"), d.count(count)) as j:
        d.use(held[j])


def matrix_product(d):
    """Each warp stages a tile, multiplies it by mma, and passes it on by stmatrix."""
    k, mma = d.k, get_instruction("mma_16x8x16", "f16")
    x, tiles = d.input(32, 8, dtype="f16"), d.shared(d.warps, 32, d.right(8, 12), dtype="f16")
    a, acc = k.registers(d.name("a"), "f16", 8), k.registers(d.name("acc"), "f32", 4)
    d.surely(acc.fill, 0)
    with d.loop(d.trips()) as i:
        k.copy(tiles[k.warp, k.lane, 0], x[k.lane, 0], d.right(8, 4))
        d.surely(k.warp_barrier, trip=i)
        k.load_matrix(a.part(0, d.right(8, 4)), tiles[d.right(k.warp, 0), k.lane, 0], d.pick(True, False))
        with k.when(d.right(True, k.lane < 16, k.warp == 0)):
            k.mma(mma, acc.part(), a.part(), a.part(0, 4))
        d.surely(k.warp_barrier, trip=i)
        if d.pick(True, False):
            k.store_matrix(tiles[k.warp, d.right(k.lane, k.lane // 2), 0], a.part(), d.pick(True, False))
            d.surely(k.warp_barrier, trip=i)
    d.use(acc[3])


def trade_registers(d):
    """For two warpgroups that start with 128 registers. They may trade back."""
    k, condition = d.k, d.pick(True, True, d.block % 2 == 0, d.n > 2)

    def move(group, registers):
        with k.when(d.right(condition, True, d.block == 0, k.warp % 4 < 2)):
            with k.role(d.name("role"), 4 * group, 4, d.right(registers, registers + 8, registers - 8)):
                d.use(1.0)
            k.comment("Adjacent roles would be alternatives.")

    given, giver = d.pick(24, 64, 88), d.pick(0, 1)
    steps = [partial(move, giver, 128 - given), partial(move, 1 - giver, 128 + given)]
    d.in_order(*d.pick(steps, steps[::-1], [steps[0], k.barrier, steps[1]]))
    if d.pick(True, False):
        d.surely(k.barrier)
        move(1 - giver, 128 - given)
        move(giver, 128 + d.pick(0, given))
