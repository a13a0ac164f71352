"""Statements in no sensible order, for the faults that no author would think of. Each adds to a `Draft`."""

from tileproof.ir import all_of, any_of, apply, choose, maximum, minimum, pack, select, shuffle, tensor
from tileproof.planner.ir.values import SIGNATURES


def _index(d, atoms, depth=2):
    """Any expression of `atoms` that is never negative."""
    if not depth:
        return d.pick(*atoms)
    a, b, small = _index(d, atoms, depth - 1), _index(d, atoms, depth - 1), d.pick(2, 3, 4, 32)
    forms = (a, a + b, a * small + b, a // small, a % small, a ^ b % 8, minimum(a, b), maximum(a - b, 0))
    return d.pick(*forms, select(a % 2 == 0, a, b), a % (b % 5 + 1))


def _condition(d, atoms):
    a, b = _index(d, atoms, 1), d.pick(0, 1, 2, 32, d.n)
    return d.pick(a < b, a >= b, a == b, a % 2 == 0, a != b, any_of(a < b, a > 40), all_of(a > b, a < 40))


def index_soup(d):
    """Random indices and guards, into an input and a shared buffer."""
    k, x, tile = d.k, d.input(d.n + 63), d.shared(d.threads)
    k.write(tile[k.thread], 0.0, d.right(True, k.thread != 7))
    d.surely(k.barrier)
    with d.loop(d.trips(), start=d.pick(0, 0, 1, k.thread % 2), step=d.pick(1, 1, 2)) as i:
        atoms = (k.thread, k.lane, k.warp, d.block, d.n, i)
        for buffer in (x, tile):
            at, extent = k.let(d.name("at"), _index(d, atoms)), buffer.shape[0]
            with k.when(d.pick(True, _condition(d, atoms))):
                d.read(buffer[at], d.right(at < extent, at <= extent, True))
        if d.pick(True, False):
            k.write(tile[_index(d, atoms) % d.threads], 1.0, k.thread == d.pick(0, i % 32))


def _value(d, atoms, dtype, depth=2):
    """Any function of `atoms`, which has a value of each type."""
    if not depth:
        return atoms[dtype]
    name = d.pick(*(name for name, (_, dtypes) in SIGNATURES.items() if dtype in dtypes))
    first, count = _value(d, atoms, dtype, depth - 1), SIGNATURES[name][0]
    others = [d.pick(atoms[dtype], 1, 3, 33) for _ in range(count - 1)]
    result = apply(name, first, *([3] if name in ("div", "rem") else others))
    return choose(result, first, 2) if result.dtype == "bool" else result


def value_soup(d):
    """Random functions of a loaded number give an index and the condition of a barrier."""
    k, dtype, halves = d.k, d.pick("i32", "i32", "u32", "f32"), d.k.registers(d.name("halves"), "f16", 2)
    loaded = k.read(d.input(d.threads, dtype="i32", values=(0, 3))[d.right(0, k.warp, k.lane)])
    atoms = {each: loaded.to(each) for each in ("i32", "u32", "f32")}
    at = k.index(_value(d, atoms, dtype).to("i32"), d.name("at"))
    d.read(d.input(8)[at], d.right(at >= 0, True) & d.right(at < 8, at <= 8, True))
    with k.when(_value(d, atoms, dtype) > 1):
        k.barrier()
    with k.when(d.right(True, k.lane > 0)):
        halves.view("u32")[0] = pack("f16", atoms["f32"], 1.0)
    d.use(halves[d.pick(0, 1)].to("f32"))


def global_soup(d):
    """Reads and writes of a workspace, mostly at a place that is the thread's own."""
    k = d.k
    scratch = k.use(tensor(d.name("scratch"), "f32", (d.blocks, 2, d.threads), role="workspace"))

    def place(row):
        return scratch[d.right(d.block, 0), row, d.right(k.thread, k.thread ^ 1, k.thread // 2)]

    k.write(place(0), 1.0, d.right(True, d.n > 1, k.lane < 31))
    with d.loop(d.trips()) as i:
        for _ in range(d.pick(1, 2, 3)):
            with k.when(d.pick(True, True, _condition(d, (k.thread, d.n, i)))):
                row = d.pick(0, 0, 0, 1, i % 2)
                d.pick(d.read, lambda at: k.write(at, 1.0))(place(row))


def register_soup(d):
    """Registers that are written and read under conditions, in loops."""
    k, held = d.k, d.k.registers(d.name("held"), "f32", 2)
    conditions = [_condition(d, (k.thread, d.block, d.n)) for _ in range(2)]

    def statements(atoms, depth):
        for _ in range(d.pick(2, 3)):
            with k.when(d.pick(True, True, *conditions, ~conditions[0], _condition(d, atoms))):
                match d.pick("write", "write", "write", "read", "loop" if depth else "read"):
                    case "write":
                        held[d.pick(0, 0, 1)] = 1.0
                    case "read":
                        d.use(held[0])
                    case "loop":
                        with d.loop(d.trips()) as i:
                            statements((i, *atoms[:1]), depth - 1)

    statements((d.n, k.thread), 2)
    d.use(shuffle(held[0], 1) if d.pick(False, False, True) else held[0])


def cursor_soup(d):
    """Threads take slots under conditions, and the slot decides what they do."""
    k, stages = d.k, d.pick(2, 3, 4)
    x, ring = (
        d.input(stages - d.pick(0, 0, 1)),
        k.ring(d.name("ring"), [d.shared(stages, 4)], consumer_warps=1),
    )
    with k.when(k.thread == 0), d.loop(stages), k.produce(ring):
        pass
    for _ in range(d.pick(0, 1, 1, 2) if stages > 2 else 1):
        with k.when(_condition(d, (k.lane, k.warp, k.warp, d.n, d.block))):
            k.acquire(ring)
    with d.loop(minimum(d.trips(), d.pick(1, 2))):
        slot = k.acquire(ring)
        d.read(x[slot])
        with k.when(slot == d.pick(0, 1, 2)):
            d.pick(k.warp_barrier, k.warp_barrier, k.barrier, lambda: None)()


def shared_soup(d):
    """Statements in no sensible order, on a buffer that starts out written."""
    k, x, tile = d.k, d.input(d.n + 2, d.threads), d.shared(3, d.threads)
    ready, number = k.mbarriers(d.name("ready"), 2, d.pick(d.threads, d.threads, 32)), d.barrier_id()
    with k.unrolled(d.name("j"), 3) as j:
        k.write(tile[j, k.thread], 0.0)
    k.barrier()

    def statement(i, depth):
        place = tile[d.pick(0, i % 3, (i + 1) % 3, i % 2), d.pick(k.thread, k.thread, d.other_thread(16))]
        guards = (
            i > 1,
            i + 2 < d.n,
            i % 2 == 0,
            k.warp == 0,
            k.warp == i % 2,
            d.block == 1,
            k.lane < 7 + i,
        )
        with k.when(d.pick(*[True] * 20, *guards)):
            match d.pick(
                *["read", "write", "barrier"] * 3, "copy", "wait", "warp", "named", "mbarrier", "loop"
            ):
                case "read":
                    d.read(place)
                case "write":
                    k.write(place, 1.0)
                case "copy":
                    k.async_copy(place, x[i % d.n, k.thread], 4)
                    k.async_commit()
                    k.async_wait(d.pick(0, 0, 1))
                case "wait":
                    k.async_wait(d.pick(0, 1))
                case "warp":
                    k.warp_barrier()
                case "named":
                    k.barrier(number, d.pick(None, None, 64), wait=d.pick(True, True, False))
                case "mbarrier":
                    k.arrive(ready, i % 2)
                    k.wait(ready, i % 2, i // 2 % 2)
                case "loop" if depth < 1:
                    with d.loop(d.pick(2, i, d.n - i, k.warp + 1)) as inner:
                        for _ in range(d.pick(1, 2, 3)):
                            statement(inner, depth + 1)
                case _:
                    k.barrier()

    with d.loop(d.trips()) as i:
        for _ in range(d.pick(2, 3, 4, 6)):
            statement(i, 0)
