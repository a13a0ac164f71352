"""Writes to another block's shared memory. The verifier and the simulator must agree on each use."""

import numpy as np
import pytest
from verified_families import judged

import tileproof as tp
from tileproof.ir import size

BLOCKS, THREADS = 3, 64
BYTES = THREADS * 16


def passing(fault=None, rounds=1):
    """Each block passes its rows to the next, whose threads read them in reverse."""
    k = tp.KernelBuilder("passing", grid=BLOCKS, block=THREADS, cluster=BLOCKS)
    x, out = (
        declare(name, "f32", (rounds, BLOCKS, THREADS, 4))
        for declare, name in ((k.input, "x"), (k.output, "out"))
    )
    inbox, full = k.shared("inbox", "f32", (THREADS, 8)), k.mbarriers("full", 1, 1)
    free = k.mbarriers("free", 1, THREADS)
    after, before = (k.cluster_rank + 1) % BLOCKS, (k.cluster_rank + BLOCKS - 1) % BLOCKS
    with k.loop("turn", rounds) as turn:
        row = k.registers("row", "f32", 4)
        with k.when(fault != "undefined"):
            k.load(row.part(), x[turn, k.block_x, k.thread, 0])
        with k.when(k.thread == 0):
            k.arrive(full, expect_bytes=BYTES + {"too few": -16, "too many": 16}.get(fault, 0))
        place = {"one place": (k.thread // 2 * 2, 0), "misaligned": (k.thread, 2), "outside": (k.thread, 8)}
        rank = {"no such block": k.cluster_rank + 1, "one receiver": 0}.get(fault, after)
        k.send(inbox[place.get(fault, (k.thread, 0))], row.part(), rank, full)
        if fault == "barrier for wait":
            k.cluster_barrier()
        else:
            k.wait(full, 0, turn % 2)
        if fault == "freed early":
            k.arrive(free, rank=before)
        k.copy(out[turn, k.block_x, k.thread, 0], inbox[THREADS - 1 - k.thread, 0], 4)
        if fault == "barrier for wait":
            k.wait(full, 0, turn % 2)
        if fault not in ("never freed", "freed early"):
            k.arrive(free, rank=before)
        if fault != "never freed":
            k.wait(free, 0, turn % 2)
    return k


def test_rows_are_passed_on_for_any_number_of_rounds():
    k = passing(rounds=size("rounds", 1, 10**6))
    assert judged(k, {"rounds": 3}) == set()
    x = np.random.default_rng(0).standard_normal((3, BLOCKS, THREADS, 4), np.float32)
    assert np.array_equal(k.kernel().simulate(x), np.roll(x, 1, axis=1)[:, :, ::-1])


@pytest.mark.parametrize(
    ("fault", "broken"),
    [
        ("barrier for wait", "races"),
        ("freed early", "races"),
        ("never freed", "races"),
        ("one place", "races"),
        ("one receiver", "races"),
        ("too few", "barriers"),
        ("too many", "barriers"),
        ("misaligned", "alignment"),
        ("outside", "bounds"),
        ("no such block", "bounds"),
    ],
)
def test_a_faulty_send_is_refuted(fault, broken):
    assert broken in judged(passing(fault, rounds=2))


def test_a_send_reads_its_registers():
    assert tp.verify(passing("undefined")).obligation("initialisation").status == "refuted"


def pair():
    """Block 0 sends 128 bytes to block 1, which has yet to wait."""
    k = tp.KernelBuilder("pair", grid=2, block=64, cluster=2)
    inbox, full = k.shared("inbox", "f32", 32, align=128), k.mbarriers("full", 1, 1)
    value = k.registers("value", "f32")
    value.fill(1.0)
    with k.when(k.thread == 0):
        k.arrive(full, expect_bytes=128)

    def send(rank=1):
        with k.when((k.cluster_rank == 0) & (k.warp == 0)):
            k.send(inbox[k.lane], value.part(), rank, full)

    return k, inbox, full, send


@pytest.mark.parametrize(("waits", "broken"), [(True, set()), (False, {"races"})])
def test_a_block_outlives_what_is_sent_to_it(waits, broken):
    k, _, full, send = pair()
    send()
    k.cluster_barrier()
    with k.when((k.cluster_rank == 1) & (k.thread == 0) & waits):
        k.wait(full, 0, 0)
    assert judged(k) == broken


@pytest.mark.parametrize(("ordered", "broken"), [(True, set()), (False, {"races"})])
def test_a_send_must_follow_the_receivers_own_use_of_the_bytes(ordered, broken):
    k, inbox, full, send = pair()
    k.write(inbox[k.lane], 2.0, k.warp == 0)
    k.cluster_barrier() if ordered else k.barrier()
    send()
    with k.when(k.cluster_rank == 1):
        k.wait(full, 0, 0)
    assert judged(k) == broken


@pytest.mark.parametrize(("barrier", "broken"), [(True, set()), (False, {"races"})])
def test_a_send_publishes_no_other_write(barrier, broken):
    k, _, full, send = pair()
    note = k.shared("note", "f32", 32)
    k.write(note[k.lane], 2.0, k.warp == 0)
    with k.when(barrier):
        k.barrier()
    send(rank=0)
    with k.when(k.cluster_rank == 0):
        k.wait(full, 0, 0)
        k.read(note[k.lane])
    assert judged(k) == broken


@pytest.mark.parametrize(("fence", "broken"), [(True, set()), (False, {"races"})])
def test_tma_reads_what_was_sent_only_after_a_proxy_fence(fence, broken):
    k, inbox, full, send = pair()
    box = k.tensor_map(k.output("out", "f32", (1, 32)), (1, 32))
    send()
    with k.when((k.cluster_rank == 1) & (k.thread == 0)):
        k.wait(full, 0, 0)
        with k.when(fence):
            k.proxy_fence()
        k.tma_store(box, (0, 0), inbox[0])
        k.tma_store_commit()
        k.tma_store_wait()
    assert judged(k) == broken


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"cluster": 1}, "cluster of several blocks"),
        ({"dtype": "f16"}, "bytes, not 2"),
        ({"space": "output"}, "in shared memory"),
        ({"ring": True}, "not Ring"),
    ],
)
def test_a_send_that_has_no_instruction_is_refused(change, words):
    k, dtype = tp.KernelBuilder("bad", 2, 32, cluster=change.get("cluster", 2)), change.get("dtype", "f32")
    inbox = getattr(k, change.get("space", "shared"))("inbox", dtype, 32)
    signal = k.ring("ring", [inbox], consumer_warps=1) if "ring" in change else k.mbarriers("full", 1, 1)
    with pytest.raises(tp.InputError, match=words):
        k.send(inbox[k.lane], k.registers("value", dtype).part(), 0, signal)
        k.kernel().compile()
