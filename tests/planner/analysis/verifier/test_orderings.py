"""Fine points of ordering in shared memory, on which the verifier and the simulator must agree."""

import numpy as np
import pytest
from verified_families import judged

import tileproof as tp
from tileproof.ir import MatrixDescriptor, get_instruction, size
from tileproof.planner.analysis.simulator import SimulationFault, simulate


@pytest.mark.parametrize(("written", "broken"), [(20, set()), (19, {"initialisation"})])
def test_a_tma_store_does_not_read_what_it_clips(written, broken):
    k = tp.KernelBuilder("clipped", grid=1, block=32)
    box, tile = k.tensor_map(k.output("out", "f32", (1, 20)), (1, 32)), k.shared("tile", "f32", 32)
    k.write(tile[k.thread], 1.0, k.thread < written)
    k.proxy_fence()
    k.barrier()
    with k.when(k.thread == 0):
        k.tma_store(box, (0, 0), tile[0])
        k.tma_store_commit()
        k.tma_store_wait()
    assert judged(k) == broken


@pytest.mark.parametrize(("waits", "broken"), [(True, set()), (False, {"races"})])
def test_a_block_outlives_its_tma_loads(waits, broken):
    k = tp.KernelBuilder("hasty", grid=1, block=1)
    box, tile = k.tensor_map(k.input("x", "f32", (1, 32)), (1, 32)), k.shared("tile", "f32", 32)
    full = k.mbarriers("full", 1, 1)
    k.arrive(full, expect_bytes=128)
    k.tma_load(tile[0], box, (0, 0), full)
    with k.when(waits):
        k.wait(full, 0, 0)
    assert judged(k) == broken


@pytest.mark.parametrize(("row", "broken"), [(0, set()), (2, set()), (-1, {"bounds"})])
def test_a_tma_store_may_start_past_its_tensor_but_not_before_it(row, broken):
    k = tp.KernelBuilder("clipped", grid=1, block=32)
    tile, out = k.shared("tile", "f32", 32, align=128), k.output("out", "f32", (2, 32), partial=True)
    k.write(tile[k.thread], 1.0)
    k.proxy_fence()
    k.barrier()
    with k.when(k.thread == 0):
        k.tma_store(k.tensor_map(out, (1, 32)), (row, 0), tile[0])
        k.tma_store_commit()
        k.tma_store_wait()
    assert judged(k) == broken


@pytest.mark.parametrize(
    ("between", "broken"),
    [("fence barrier", set()), ("fence barrier fence", set()), ("barrier fence", {"races"})],
)
def test_a_readers_proxy_fence_must_be_ordered_before_the_tma_load(between, broken):
    k = tp.KernelBuilder("refill", grid=1, block=32)
    tile, full = k.shared("tile", "f32", 32, align=128), k.mbarriers("full", 1, 1)
    rows = k.tensor_map(k.input("x", "f32", (2, 32)), (1, 32))
    with k.loop("i", 2) as i:
        with k.when(k.thread == 0):
            k.arrive(full, expect_bytes=128)
            k.tma_load(tile[0], rows, (i, 0), full)
        k.wait(full, 0, i)
        k.read(tile[k.thread])
        for step in between.split():
            k.proxy_fence() if step == "fence" else k.barrier()
    assert judged(k) == broken


def test_a_phase_that_nobody_waits_for_is_over_once_its_arrivals_are():
    def arrivals(between):
        k = tp.KernelBuilder("unheard", grid=1, block=64)
        k.input("like", "f32", n := size("n", 1, 10**6))
        with k.loop("i", n):
            k.barrier(1, wait=False)
            between(k)
        return k

    assert tp.verify(arrivals(lambda k: k.barrier())).ok
    assert tp.verify(arrivals(lambda k: k.warp_barrier())).obligation("barriers").status == "refuted"


@pytest.mark.parametrize(("barrier", "broken"), [(True, set()), (False, {"races"})])
def test_a_wgmma_wait_covers_one_warp_and_warps_may_part_between_wgmmas(barrier, broken):
    k = tp.KernelBuilder("parting", grid=1, block=128)
    tile, acc, ready = k.shared("tile", "f32", 512), k.registers("acc", "f32", 4), k.mbarriers("ready", 1, 32)
    with k.role("waiter", 0, 1):
        k.wait(ready, 0, 0)
    with k.role("signaller", 3, 1):
        k.arrive(ready)
    k.copy(tile[4 * k.thread], k.input("x", "f32", 512)[4 * k.thread], 4)
    k.proxy_fence()
    k.barrier()
    operand = MatrixDescriptor(tile[0], 128, 256, 0)
    k.wgmma_fence(acc)
    k.wgmma(get_instruction("wgmma_64x8x16", "f16"), acc.part(), operand, operand, False)
    k.wgmma_commit()
    k.wgmma_wait(0, acc)
    k.barrier() if barrier else k.warp_barrier()
    k.write(tile[k.thread], 0.0)
    assert judged(k) == broken


@pytest.mark.parametrize(("own_row", "broken"), [(True, set()), (False, {"races"})])
def test_a_row_of_ldmatrix_is_read_by_the_lane_that_addresses_it(own_row, broken):
    k = tp.KernelBuilder("rows", grid=1, block=32)
    tile = k.shared("tile", "f32", (32, 4))
    k.copy(tile[k.lane, 0], k.input("x", "f32", (32, 4))[k.lane, 0], 4)
    k.load_matrix(k.registers("rows", "f32", 4).part(), tile[k.lane if own_row else 31 - k.lane, 0])
    assert judged(k) == broken


def test_an_empty_grid_runs_nothing():
    n = size("n", 1, 100)
    k = tp.KernelBuilder("whole_blocks", grid=n // 32, block=32)
    k.read(k.input("x", "f32", n)[k.block_x * 32 + k.thread])
    assert judged(k, {"n": 5}) == set()


def histogram(atomic=True, cleared=256, barrier=True):
    n = size("n", 1, 1 << 20)
    k = tp.KernelBuilder("histogram", grid=4, block=256)
    keys, bins = k.input("keys", "i32", n), k.shared("bins", "i32", 256)
    k.write(bins[k.thread], 0, k.thread < cleared)
    with k.when(barrier):
        k.barrier()
    with k.loop("i", n, start=k.block_x * 256 + k.thread, step=1024) as i:
        key = k.index(k.read(keys[i]), "key")
        with k.when((key >= 100) & (key < 256)):
            k.atomic("add", bins[key], 1) if atomic else k.write(bins[key], k.read(bins[key]) + 1)
    k.barrier()
    k.copy(k.output("out", "i32", (4, 256))[k.block_x, k.thread], bins[k.thread], guard=k.thread < cleared)
    return k.module()


def test_a_histogram_in_shared_memory_is_proved_for_any_keys():
    assert tp.verify(histogram()).ok


@pytest.mark.parametrize(
    ("fault", "broken"),
    [({"atomic": False}, "races"), ({"barrier": False}, "races"), ({"cleared": 255}, "initialisation")],
)
def test_a_faulty_histogram_is_refuted_with_keys_that_show_it(fault, broken):
    witness = next(
        each for each in tp.verify(histogram(**fault)).findings if each.obligation == broken
    ).witness
    keys = np.zeros(witness.sizes["n"], np.int32)
    assert simulate(histogram(**fault), {"keys": keys}, detect_races=True).blocks_run == 4
    for element, value in witness.loaded.items():
        keys[int(element.removeprefix("keys[")[:-1])] = value
    with pytest.raises(SimulationFault):
        simulate(histogram(**fault), {"keys": keys}, detect_races=True)


@pytest.mark.parametrize(("halves", "status"), [(2, "proved"), (1, "refuted")])
def test_a_parity_may_count_from_where_the_loop_starts(halves, status):
    k = tp.KernelBuilder("alternate", grid=4, block=32)
    tile = k.shared("tile", "f32", (2, 32))
    with k.loop("i", k.scalar(size("n", 1, 1000)), start=k.block_x) as i:
        half = (i + 4 - k.block_x) % halves
        k.write(tile[half, k.thread], 1.0)
        k.barrier()
        k.read(tile[half, 31 - k.thread])
    assert tp.verify(k).status == status


@pytest.mark.parametrize(("writer", "status"), [(1, "unknown"), (0, "refuted")])
def test_a_later_statement_of_another_warp_may_write_first(writer, status):
    k = tp.KernelBuilder("handed", grid=1, block=64)
    out, passed = k.output("out", "f32", 32), k.output("passed", "f32", 32)
    with k.when(k.warp == 0):
        k.barrier(1, 64)
        k.write(out[k.lane], k.read(passed[k.lane]))
    with k.when(k.warp == writer):
        k.write(passed[k.lane], 3.0)
    with k.when(k.warp == 1):
        k.barrier(1, 64, wait=False)
    assert tp.verify(k).status == status


@pytest.mark.parametrize(("remainder", "status"), [(3, "proved"), (1, "refuted")])
def test_a_tensor_need_be_aligned_only_for_accesses_that_are_made(remainder, status):
    k, n = tp.KernelBuilder("dead", grid=1, block=1), size("n", 1, 50)
    x, held = k.input("x", "f32", n + 3, align=4), k.registers("held", "f32", 4)
    held.fill(0)
    with k.when(n * n % 4 == remainder):
        k.load(held.part(), x[0])
    k.write(k.output("out", "f32", 1)[0], held[0])
    assert tp.verify(k).status == status
