"""Kernels described with the builder: what is proved for every size, and what is honestly left open."""

import json

import pytest
from verified_families import simulated

import tileproof as tp
from tileproof.ir import ceil_div, size
from tileproof.planner.analysis.verifier.concurrency import runs
from tileproof.planner.ir import statements as s


def broken(kernel):
    return {finding.obligation for finding in tp.verify(kernel).findings}


def doubled(fault=None):
    n = size("n", 1, 100_000)
    k = tp.KernelBuilder("doubled", grid=n // 64 if fault == "floor" else ceil_div(n, 64), block=64)
    x, out, held = k.input("x", "f32", n), k.output("out", "f32", n), k.shared("held", "f32", 64)
    i = k.block_x * 64 + k.thread
    with k.when(i < n):
        k.copy(held[k.thread], x[i])
    k.barrier()
    with k.when(i <= n if fault == "one past" else i < n):
        k.write(out[i], 2 * k.read(held[63 - k.thread if fault == "mirror" else k.thread]))
    return k.module()


def test_guards_around_shared_memory_are_followed_for_every_size():
    assert tp.verify(doubled()).ok


@pytest.mark.parametrize(("fault", "kind"), [("one past", "bounds"), ("mirror", "initialisation")])
def test_a_witness_gives_the_sizes_at_which_the_simulator_fails(fault, kind):
    finding = next(item for item in tp.verify(doubled(fault)).findings if item.obligation == kind)
    assert simulated(doubled(fault), finding.witness.sizes).kind in ("out_of_bounds", "uninitialized")
    assert not simulated(doubled(fault), {"n": 128}).unwritten


def test_a_grid_that_rounds_down_misses_an_element():
    (finding,) = tp.verify(doubled("floor")).findings
    n, (element,) = finding.witness.sizes["n"], finding.witness.element
    assert finding.obligation == "coverage"
    assert n // 64 * 64 <= element < n


@pytest.mark.parametrize("stride", [132 * 256, 131 * 256, 133 * 256])
def test_a_grid_stride_loop_over_flattened_indices(stride):
    rows, cols = size("rows", 1, 30_000), size("cols", 1, 30_000)
    k = tp.KernelBuilder("fill", grid=132, block=256)
    k.input("like", "f32", (rows, cols))
    out = k.output("out", "f32", (rows, cols))
    with k.loop("i", rows * cols, start=k.block_x * 256 + k.thread, step=stride) as i:
        k.write(out[i // cols, i % cols], 1.0)
    report = tp.verify(k)
    assert report.ok == (stride == 132 * 256), str(report)
    assert stride >= 132 * 256 or report.obligation("ownership").status == "refuted"


def ping_pong(parity=lambda step: step // 2 % 2, late_barrier=None):
    """Two slots filled by TMA, with mbarriers driven by hand."""
    steps = size("steps", 1, 1_000_000)
    k = tp.KernelBuilder("by_hand", grid=1, block=64)
    x, out = k.input("x", "f32", (steps, 64)), k.output("out", "f32", (steps, 64))
    slots, full = k.shared("slots", "f32", (2, 64), align=128), k.mbarriers("full", 2, arrivals=1)
    rows = k.tensor_map(x, (1, 64))
    with k.loop("step", steps) as step:
        with k.when(k.thread == 0):
            k.arrive(full, step % 2, expect_bytes=256)
            k.tma_load(slots[step % 2, 0], rows, (step, 0), full, step % 2)
        k.wait(full, step % 2, parity(step))
        k.copy(out[step, k.thread], slots[step % 2, 63 - k.thread])
        k.proxy_fence()
        with k.when(True if late_barrier is None else step < late_barrier):
            k.barrier()
    return k.module()


def test_mbarriers_driven_by_hand_are_proved_for_any_trip_count():
    assert tp.verify(ping_pong()).ok
    assert not simulated(ping_pong(), {"steps": 7}).unwritten


def test_a_wrong_parity_is_found():
    module = ping_pong(parity=lambda step: step % 2)
    report = tp.verify(module)
    assert report.status == "refuted"
    assert simulated(module, report.findings[0].witness.sizes).kind in ("race", "deadlock", "uninitialized")


def test_a_fault_that_needs_many_trips_is_never_called_proved(monkeypatch):
    monkeypatch.setattr(runs, "_SAMPLE_STEPS", 10_000)
    assert tp.verify(ping_pong(late_barrier=40)).status == "refuted"
    report = tp.verify(ping_pong(late_barrier=900_000))
    assert report.status == "unknown"
    assert "runs of single blocks or clusters had no fault" in str(report)


def test_a_barrier_under_a_ragged_guard_splits_a_warp():
    k = tp.KernelBuilder("ragged", grid=2, block=64)
    out, i = k.output("out", "f32", 100), k.block_x * 64 + k.thread
    with k.when(i < 100):
        k.barrier()
        k.write(out[i], 0.0)
    finding = next(item for item in tp.verify(k).findings if item.obligation == "convergence")
    assert [actor.thread[0] for actor in finding.witness.actors] == [32, 36]
    assert simulated(k.module()).kind in ("divergence", "deadlock")


@pytest.mark.parametrize(("least", "faults"), [(0, {"initialisation"}), (1, set())])
def test_a_register_written_in_a_loop_needs_a_first_trip(least, faults):
    n = size("n", 1, 50)
    k = tp.KernelBuilder("last", grid=1, block=1)
    x, out, value = k.input("x", "f32", n), k.output("out", "f32", 1), k.registers("value", "f32")
    with k.loop("i", n - 1 + least) as i:
        value[0] = k.read(x[i])
    k.write(out[0], value[0])
    assert broken(k) == faults


def test_declared_bounds_are_checked_and_not_trusted():
    k = tp.KernelBuilder("liar", grid=1, block=64)
    out, narrow = k.output("out", "f32", 32), size("narrow", 0, 31)
    k.add(s.Let(narrow, k.thread))
    k.write(out[narrow], 0.0)
    assert broken(k) == {"bounds", "overflow"}


def test_barriers_are_not_followed_through_global_memory():
    k = tp.KernelBuilder("exchange", grid=1, block=64)
    scratch, out = k.use(tp.ir.tensor("scratch", "f32", 64, role="workspace")), k.output("out", "f32", 64)
    k.write(scratch[k.thread], 1.0)
    k.barrier()
    k.copy(out[k.thread], scratch[63 - k.thread])
    report = tp.verify(k)
    assert (report.status, report.obligation("races").status) == ("unknown", "unknown")


def test_a_spent_budget_gives_unknown():
    report = tp.verify(ping_pong(), budget=0)
    assert (report.status, report.ok, bool(report), report.findings) == ("unknown", False, False, ())


def test_a_report_is_plain_data():
    data = json.loads(json.dumps(tp.verify(doubled("one past")).to_dict()))
    assert data["status"] == "refuted"
    assert data["findings"][0]["witness"]["sizes"] == {"n": 1}


def test_other_compilers_kernels_are_unknown():
    report = tp.verify(tp.plan(tp.Matmul(m=256, n=256, k=256, dtype="f16"), "mi300x"))
    assert {obligation.status for obligation in report.obligations} == {"unknown"}


def test_bad_input():
    with pytest.raises(tp.InputError, match="not str"):
        tp.verify("kernel.cu")
    k = tp.KernelBuilder("stray", grid=1, block=32)
    out = k.output("out", "f32", 32)
    with k.loop("i", 4) as i:
        pass
    k.write(out[i], 0.0)
    with pytest.raises(tp.InputError, match="i is used outside its scope"):
        tp.verify(k)


@pytest.mark.parametrize(("barrier", "faults"), [(True, set()), (False, {"races"})])
def test_threads_that_take_different_trips_and_a_global_index_into_shared_memory(barrier, faults):
    n = size("n", 1, 1 << 24)
    k = tp.KernelBuilder("sums", grid=1000, block=64)
    x, out, sums = k.input("x", "f32", n), k.output("out", "f32", 64_000), k.shared("sums", "f32", 64)
    me = k.block_x * 64 + k.thread
    k.write(sums[me % 64], 0.0)
    with k.loop("i", n, start=me, step=256) as i:
        k.write(sums[k.thread], k.read(sums[k.thread]) + k.read(x[i]))
    if barrier:
        k.barrier()
    k.copy(out[me], sums[(me + 1) % 64])
    assert broken(k) == faults
    assert tp.verify(k).ok == barrier


@pytest.mark.parametrize(("shift", "ok"), [(0, True), (1, False)])
def test_a_second_pass_rereads_what_its_thread_wrote_in_the_first(shift, ok):
    n = size("n", 1, 50_000)
    k = tp.KernelBuilder("passes", grid=1, block=64)
    x, out = k.input("x", "f32", n), k.output("out", "f32", n)
    with k.loop("i", n, start=k.thread, step=64) as i:
        k.copy(out[i], x[i])
    with k.loop("j", n, start=(k.thread + shift) % 64, step=64) as j:
        k.write(out[j], 2 * k.read(out[j]))
    assert tp.verify(k).ok == ok


@pytest.mark.parametrize("waits_first", [True, False])
def test_a_thread_may_not_overwrite_the_source_of_its_own_copy(waits_first):
    k = tp.KernelBuilder("in_place", grid=1, block=32)
    x, held = k.input("x", "f32", 32), k.shared("held", "f32", 32)
    k.async_copy(held[k.thread], x[k.thread], 4)
    k.async_commit()
    if waits_first:
        k.async_wait()
    k.write(x[k.thread], 0.0)
    k.async_wait()
    assert tp.verify(k).ok == waits_first


def reversed_rows():
    rows, n = size("rows", 1, 10_000), size("n", 1, 400)
    k = tp.KernelBuilder("reverse", grid=rows, block=128)
    x, out = k.input("x", "f32", (rows, n)), k.output("out", "f32", (rows, n))
    row = k.shared("row", "f32", 400)
    with k.loop("j", n, start=k.thread, step=128) as j:
        k.copy(row[j], x[k.block_x, j])
    k.barrier()
    with k.loop("j", n, start=k.thread, step=128) as j:
        k.copy(out[k.block_x, j], row[n - 1 - j])
    return k


def test_sizes_are_run_one_by_one_except_those_that_only_count_blocks():
    assert tp.verify(reversed_rows()).ok


def test_a_fault_in_one_block_on_one_late_trip_gets_a_witness():
    n = size("n", 1, 100_000)
    k = tp.KernelBuilder("late", grid=4, block=64)
    x, held = k.input("x", "f32", (n, 64)), k.shared("held", "f32", 64)
    with k.loop("t", n) as t:
        k.copy(held[k.thread], x[t, k.thread])
        with k.when((k.block_x != 2) | (t != 66)):
            k.barrier()
        k.read(held[63 - k.thread])
        k.barrier()
    witness = tp.verify(k).findings[0].witness
    assert (witness.actors[0].block, witness.actors[0].iteration) == ((2, 0, 0), {"t": 66})


@pytest.mark.parametrize(("signalled", "ok"), [(2, True), (1, False)])
def test_a_multicast_pipeline_whose_slots_are_released_to_each_block_by_hand(signalled, ok):
    n = size("n", 1, 100_000)
    k = tp.KernelBuilder("multicast", grid=2, block=64, cluster=2)
    halves, held = k.tensor_map(k.input("x", "f32", (n, 64)), (1, 32)), k.shared("held", "f32", (2, 64))
    full, empty, half = k.mbarriers("full", 2, 1), k.mbarriers("empty", 2, signalled), 32 * k.cluster_rank
    with k.when(k.thread == 32), k.loop("t", n) as t:
        k.wait(empty, t % 2, (t // 2 + 1) % 2)
        k.arrive(full, t % 2, expect_bytes=256)
        k.tma_load(held[t % 2, half], halves, (t, half), full, t % 2, multicast=0b11)
    with k.when(k.warp == 0), k.loop("t", n) as t:
        k.wait(full, t % 2, t // 2 % 2)
        k.read(held[t % 2, 2 * k.lane])
        k.proxy_fence()
        k.warp_barrier()
        with k.when(k.lane < signalled):
            k.arrive(empty, t % 2, rank=(k.cluster_rank + k.lane) % 2)
    k.cluster_barrier()
    assert tp.verify(k).ok == ok


@pytest.mark.parametrize(("per_row", "ok"), [(5, True), (4, False)])
def test_a_tile_number_may_be_scaled_before_it_is_divided(per_row, ok):
    rows = size("rows", 1, 100_000)
    k = tp.KernelBuilder("scaled", rows * 5, 16)
    first = k.let("first", k.block_x * 16)
    k.write(k.output("out", "f32", (rows, 80))[first // 80, k.block_x % per_row * 16 + k.thread], 1.0)
    assert tp.verify(k).status == ("proved" if ok else "refuted")
