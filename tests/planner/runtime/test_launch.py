"""Calls, against a stand-in for the driver that runs the simulator on whatever memory it is passed."""

import subprocess
import sys
import threading
from functools import cache

import numpy as np
import pytest
from fake_gpu import ILLEGAL_ADDRESS, OnGpu, lend_to_torch, set_allocation
from small_kernels import scale_and_shift

import tileproof as tp
from tileproof.planner.runtime import driver
from tileproof.planner.runtime.launch import WrongGpu
from tileproof.planner.runtime.timing import input_sets, time_launches, time_runners

HOPPER = {"instruction": "wgmma_64x64x16", "load_a": "tma", "load_b": "tma", "tile_m": 64, "tile_n": 64}


@cache
def planned(target="h100", split_k=1, **changes):
    op = tp.Matmul(**{"m": 72, "n": 80, "k": 128, "dtype": "f16", **changes})
    return tp.plan(
        op, target, where={**(HOPPER if target == "h100" else {}), "split_k": split_k, "cluster_k": 1}
    )


def operands(m=72, n=80, k=128):
    rng = np.random.default_rng(m)
    return (rng.integers(-3, 4, shape).astype(np.float16) for shape in ((m, k), (k, n)))


@pytest.mark.parametrize(
    "options", [{}, {"split_k": 2}, {"target": "l40s"}, {"b_layout": "nk", "a_layout": "km", "ldb": 136}]
)
def test_numpy_arrays_are_copied_there_and_back(fake_gpu, options):
    kernel = fake_gpu.watch(tp.lower(planned(**options)))
    a, b = operands()
    assert np.array_equal(kernel(a, b), a @ b)
    main, resources = fake_gpu.launches[0], kernel.plan.resources
    assert (main.grid, main.shared_bytes) == (resources.grid, resources.shared_bytes)
    assert main.overlaps == ("target" not in options)
    out = np.zeros((80, 72), np.float16).T
    assert kernel(b=b, a=a, out=out) is out
    assert np.array_equal(out, a @ b)


def test_gpu_arrays_are_used_in_place_on_their_stream(fake_gpu):
    kernel = fake_gpu.watch(tp.lower(planned()))
    a, b = (OnGpu(array, stream=77) for array in operands())
    out = OnGpu(np.zeros((72, 80), np.float16))
    kernel(a, b, out=out)
    encodings = fake_gpu["encodings"]
    kernel(a, b, out=out, stream=88)
    assert np.array_equal(out.array, a.array @ b.array)
    assert [launch.stream for launch in fake_gpu.launches] == [77, 88]
    assert fake_gpu.launches[0].pointers["a"] == a.array.ctypes.data
    assert fake_gpu["encodings"] == encodings > 0


def test_a_range_is_read_from_the_arguments(fake_gpu):
    kernel = fake_gpu.watch(tp.lower(planned(m=tp.Range(1, 200))))
    for m in (1, 65, 200):
        a, b = operands(m)
        assert np.array_equal(kernel(a, b), a @ b)
        assert fake_gpu.launches[-1].sizes == {"m": m}
    with pytest.raises(tp.InputError, match=r"m = 201, outside .* 1\.\.200"):
        kernel(*operands(201))


def test_bad_pointers_are_refused_before_any_launch(fake_gpu):
    kernel = fake_gpu.watch(tp.lower(planned(m=128, n=128)))
    a, b = operands(128, 128)
    out = OnGpu(a)
    with pytest.raises(tp.InputError, match=r"b starts at .* not aligned to 16"):
        kernel(OnGpu(a), OnGpu(b, offset=2), out=out)
    with pytest.raises(tp.InputError, match="out overlaps a"):
        kernel(out, OnGpu(b), out=out)
    with pytest.raises(tp.InputError, match=r"b has strides \(1, 128\)"):
        kernel(OnGpu(a), OnGpu(b.T), out=out)
    assert not fake_gpu.launches
    same = OnGpu(a)
    assert np.array_equal(kernel(same, same, out=out).array, a @ a)


def test_memory_that_is_null_freed_or_too_short_is_refused_even_after_a_good_call(fake_gpu):
    kernel = tp.lower(planned())
    (a, b), out = map(OnGpu, operands()), OnGpu(np.zeros((72, 80), np.float16))
    kernel(a, b, out=out)
    for nbytes, message in (
        (b.array.nbytes - 2, "b needs 20,480 bytes .* ends sooner"),
        (0, "b points .* freed"),
    ):
        set_allocation(b.array.ctypes.data, nbytes)
        with pytest.raises(tp.InputError, match=message):
            kernel(a, b, out=out)
    b.__cuda_array_interface__["data"] = (0, False)
    with pytest.raises(tp.InputError, match="b points at 0x0, which is null"):
        kernel(a, b, out=out)
    assert len(fake_gpu.order) == 1


def test_a_read_only_array_is_read_but_never_written(fake_gpu):
    kernel = tp.lower(planned(m=128, n=128))
    a, b, out = (OnGpu(np.zeros((128, 128), np.float16)) for _ in range(3))
    a.__cuda_array_interface__["data"] = (a.array.ctypes.data, True)
    kernel(a, b, out=out)
    with pytest.raises(tp.InputError, match="out is read-only"):
        kernel(out, b, out=a)
    k = tp.KernelBuilder("in_place", grid=1, block=128)
    k.write(k.input("x", "f16", (128, 128))[0, k.thread], 1.0)
    with pytest.raises(tp.InputError, match="x is read-only"):
        k.kernel()(a)


@pytest.mark.parametrize(
    ("named", "given", "order"),
    [
        ((7, 7, None), None, [7]),
        ((None, 7, None), None, [7]),
        ((7, 7, 8), None, [(7, 8), 7, (8, 7)]),
        ((None, 7, 7), 9, [(9, 7), 9, (7, 9)]),
    ],
)
def test_a_launch_is_ordered_with_the_stream_of_every_array(fake_gpu, named, given, order):
    a, b, out = (OnGpu(np.zeros((128, 128), np.float16), stream=stream) for stream in named)
    tp.lower(planned(m=128, n=128))(a, b, out=out, stream=given)
    assert fake_gpu.order == order


@pytest.mark.parametrize(("version", "cleared"), [(13010, {"b"}), (13020, set())])
def test_older_drivers_have_bit_85_cleared_in_the_maps_of_small_tensors(fake_gpu, version, cleared):
    fake_gpu["version"] = version
    fake_gpu.watch(tp.lower(planned(m=512)))(*operands(512))  # a is exactly 128 KiB
    assert {name for name in "ab" if not fake_gpu.maps[name].flags >> 21 & 1} == cleared


def test_a_map_of_tf32_has_the_type_that_rounds(fake_gpu):
    op = tp.Matmul(m=64, n=64, k=64, dtype="tf32", b_layout="nk")
    fake_gpu.watch(tp.lower(tp.plan(op, "h100", where={"load_a": "tma", "split_k": 1})))(**op.random_inputs())
    assert fake_gpu.maps["a"].type == driver.cuda().CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_TFLOAT32


@pytest.mark.parametrize(("cluster", "allowed"), [(8, 0), (16, 1)])
def test_the_driver_is_told_to_allow_a_cluster_of_over_eight_blocks(fake_gpu, cluster, allowed):
    k = tp.KernelBuilder("ranks", grid=cluster, block=1, cluster=cluster)
    k.write(k.output("out", "i32", cluster)[k.block_x], k.cluster_rank)
    assert fake_gpu.watch(k.kernel())().tolist() == list(range(cluster))
    assert fake_gpu["wide_clusters"] == allowed


def test_a_driver_error_is_raised_by_name(fake_gpu):
    fake_gpu.status = ILLEGAL_ADDRESS
    with pytest.raises(driver.CudaError, match="cuLaunchKernelEx failed: CUDA_ERROR_ILLEGAL_ADDRESS"):
        tp.lower(planned())(*operands())


def test_another_gpu_needs_the_instructions_and_the_room(fake_gpu):
    fake_gpu["sm"], fake_gpu["shared"] = 89, 101376
    with pytest.raises(WrongGpu, match=r"planned for sm_90, and Fake GPU \(sm_89\) lacks"):
        tp.lower(tp.plan(planned().op, "h100", where={**HOPPER, "stages": 2, "tile_k": 64}))(*operands())
    with pytest.raises(WrongGpu, match="gives a block 101,376"):
        tp.lower(tp.plan(planned().op, "a100", where=["shared_bytes > 101376"]))(*operands())


@pytest.mark.parametrize(
    ("compiled", "budget", "refusal"), [(168, 232, None), (168, 240, "would hang"), (160, 232, "would hang")]
)
def test_roles_must_be_covered_by_the_compiled_registers(fake_gpu, compiled, budget, refusal):
    k = tp.KernelBuilder("trade", grid=1, block=384, registers=168)
    out = k.output("out", "f32", 384)
    for name, first, warps, registers in (("consumer", 0, 8, budget), ("producer", 8, 4, 40)):
        with k.role(name, first, warps, registers):
            k.write(out[k.thread_x], 1.0)
    fake_gpu["registers"] = compiled
    if refusal is None:
        assert fake_gpu.watch(k.kernel())().sum() == 384
    else:
        with pytest.raises(tp.InputError, match=refusal):
            k.kernel()()


@pytest.mark.parametrize("split_k", [1, 2])
def test_torch_takes_the_short_way_only_for_what_was_checked(fake_gpu, monkeypatch, split_k):
    torch = pytest.importorskip("torch")
    described = lend_to_torch(fake_gpu, monkeypatch)
    kernel = fake_gpu.watch(tp.lower(planned(split_k=split_k, bias=True)))
    a, b = (torch.tensor(array) for array in operands())
    bias = torch.ones(80, dtype=torch.float16)
    first = kernel(a, b, bias=bias)
    results = []
    thread = threading.Thread(target=lambda: results.append(kernel(2 * a, b, bias=bias)))
    thread.start()
    thread.join()
    assert described == ["a", "b", "bias"]
    assert torch.equal(first, a @ b + 1) and torch.equal(results[0], 2 * a @ b + 1)
    assert {launch.stream for launch in fake_gpu.launches} == {5}
    shifted = torch.zeros(a.numel() + 1, dtype=a.dtype)[1:].view(a.shape)
    freed = a.clone()
    freed.untyped_storage().resize_(0)
    for wrong, message in (
        (a.float(), "type"),
        (a[:5], "shape"),
        (a.T.contiguous().T, "strides"),
        (shifted, "aligned"),
        (freed, "storage has 0"),
    ):
        with pytest.raises(tp.InputError, match=message):
            kernel(wrong, b, bias=bias)


def test_scalars_and_several_outputs_take_the_short_way_too(fake_gpu, monkeypatch):
    torch = pytest.importorskip("torch")
    described = lend_to_torch(fake_gpu, monkeypatch)
    kernel, x = scale_and_shift(), torch.arange(40.0)
    for alpha in (2.0, -0.5, 0.0, -0.0, 1e60):
        scaled, shifted = kernel(alpha=alpha, x=x)
        factor = torch.tensor(alpha, dtype=torch.float64).float()
        assert torch.equal(scaled[1:].view(torch.int32), (x * factor)[1:].view(torch.int32))
        assert torch.equal(shifted, x + factor)
    assert described == ["x"]
    outs = torch.zeros(40), torch.zeros(40)
    for alpha in (3.0, 4.0):
        assert kernel(x, alpha, out=outs)[1] is outs[1] and torch.equal(outs[0], x * alpha)
    assert described == ["x", "x", "scaled", "shifted"]


def test_timing_divides_by_the_calls_that_were_replayed(fake_gpu):
    kernels = {"one launch": tp.lower(planned()), "two launches": tp.lower(planned(split_k=2))}
    timings = time_runners(
        {name: kernel.runner for name, kernel in kernels.items()}, planned().op.random_inputs()
    )
    assert [timing.us for timing in timings.values()] == pytest.approx([5, 10], rel=1e-4)


def test_timing_rotates_over_more_than_the_cache(fake_gpu):
    sets, seen = input_sets(50_000), []
    assert sets * 50_000 >= 2 * driver.get_device().l2_bytes
    time_launches({"nothing": lambda index, stream: seen.append(index)}, sets, rounds=1, round_ms=0.01)
    assert set(seen) == set(range(sets))


def test_without_a_driver_a_call_says_so(no_gpu):
    with pytest.raises(driver.NoGpu, match="no NVIDIA driver"):
        tp.lower(planned())(*operands())


def test_without_the_cuda_extra_only_a_call_needs_it():
    script = """
import sys; sys.modules["cuda"] = None
import tileproof as tp
from tileproof.planner.runtime import driver, timing
op = tp.Matmul(m=16, n=16, k=16, dtype="f16")
kernel, inputs = tp.lower(tp.plan(op, "a100")), op.random_inputs()
assert abs(kernel.simulate(**inputs) - op.reference(**inputs)).max() < 0.01 and driver.gpu_count() == 0
kernel(**inputs)
"""
    error = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "NoGpu: running a kernel needs cuda-bindings; install tileproof[cuda]" in error
