"""Calls on a real GPU, from each array library."""

import os
import subprocess
import sys
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import tileproof as tp
from tileproof.planner.operations import float64
from tileproof.planner.runtime import driver
from tileproof.planner.runtime.memory import allocate
from tileproof.planner.runtime.timing import time_torch
from tileproof.planner.tools.validation import comparison

pytestmark = pytest.mark.gpu
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

M, N, K = 200, 136, 256


@cache
def kernel_for(split_k=1, **changes):
    op = tp.Matmul(**{"m": M, "n": N, "k": K, "dtype": "f16", **changes})
    return tp.lower(tp.plan(op, f"sm_{driver.get_device().sm}", where={"split_k": split_k, "cluster_k": 1}))


def operands(m=M, seed=0):
    """Small whole numbers, whose products every type holds exactly."""
    rng = np.random.default_rng(seed)
    a, b = (rng.integers(-1, 2, shape).astype(np.float32) for shape in ((m, K), (K, N)))
    return a, b, a @ b


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA")
    return torch


def in_torch(torch, *arrays, dtype="float16"):
    return [torch.from_numpy(array).cuda().to(getattr(torch, dtype)) for array in arrays]


@pytest.mark.parametrize("split_k", [1, 2])
def test_numpy(split_k):
    a, b, product = operands()
    assert np.array_equal(kernel_for(split_k)(a.astype(np.float16), b.astype(np.float16)), product)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
def test_torch_with_a_transposed_weight_and_a_bias(torch, dtype):
    if dtype != "bfloat16" and driver.get_device().sm < 89:
        pytest.skip("this GPU has no fp8")
    a, b, product = operands()
    x, w = in_torch(torch, a, np.ascontiguousarray(b.T), dtype=dtype)
    bias, expected = in_torch(torch, np.ones(N), product + 1, dtype="bfloat16")
    kernel = kernel_for(dtype=dtype, b_layout="nk", bias=True)
    for _ in range(2):  # the second call of each form takes the short way
        out = torch.zeros_like(expected)
        assert kernel(x, w.T, bias=bias, out=out) is out
        assert torch.equal(out, expected) and torch.equal(kernel(x, w.T, bias), expected)


@pytest.mark.parametrize("explicit", [False, True])
def test_torch_streams_order_the_kernel_after_earlier_work(torch, explicit):
    a, b, expected = in_torch(torch, *operands())
    kernel, late, stream = kernel_for(2), torch.zeros_like(a), torch.cuda.Stream()
    kernel(a, b)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)
        late.copy_(a)
        out = None if explicit else kernel(late, b)
    out = kernel(late, b, stream=stream) if explicit else out
    stream.synchronize()
    assert torch.equal(out, expected)


def test_torch_graph_capture_from_the_very_first_call(torch):
    a, b, expected = in_torch(torch, *operands())
    kernel, graph = tp.lower(kernel_for(2).plan), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        first, second = kernel(a, b), kernel(a, b)
    a.neg_()
    graph.replay()
    assert torch.equal(first, -expected) and torch.equal(second, -expected)


def test_one_kernel_for_a_range(torch):
    kernel = kernel_for(m=tp.Range(1, 300))
    for m in (1, 129, 300, 1):
        a, b, expected = in_torch(torch, *operands(m))
        assert torch.equal(kernel(a, b), expected)
    with pytest.raises(tp.InputError, match="outside the range"):
        kernel(*in_torch(torch, *operands(301)[:2]))


def test_torch_mistakes_are_refused_even_after_a_good_call(torch):
    a, b, expected = in_torch(torch, *operands())
    kernel = kernel_for()
    kernel(a, b)
    shifted = torch.zeros(M * K + 1, dtype=a.dtype, device="cuda")[1:].view(M, K)
    mistakes = {"device cpu": a.cpu(), "type": a.float(), "shape": a[1:], "strides": a.T.contiguous().T}
    for message, wrong in {**mistakes, "aligned": shifted}.items():
        with pytest.raises(tp.InputError, match=message):
            kernel(wrong, b)
    with pytest.raises(tp.InputError, match="overlaps"):
        kernel(a, b, out=a.view(-1)[: M * N].view(M, N))
    assert torch.equal(kernel(a, b), expected)


def foreign(pointer, shape, stream=None, read_only=False):
    interface = {
        "shape": shape,
        "typestr": "<f2",
        "data": (pointer, read_only),
        "version": 3,
        "stream": stream,
    }
    return SimpleNamespace(__cuda_array_interface__=interface)


def test_memory_that_is_not_there_is_refused_and_the_context_lives(torch):
    a, b, expected = in_torch(torch, *operands())
    kernel, out = kernel_for(), torch.empty_like(expected)
    with allocate(driver.get_device(), K * N * 2) as memory, allocate(driver.get_device(), 1024) as short:
        kernel(a, foreign(memory.pointer, (K, N)), out=out)
        for pointer in (short.pointer, memory.pointer + 16):
            with pytest.raises(tp.InputError, match="ends sooner"):
                kernel(a, foreign(pointer, (K, N)), out=out)
    on_host = np.zeros((K, N), np.float16)
    for pointer, message in ((memory.pointer, "freed"), (0, "null"), (on_host.ctypes.data, "not GPU memory")):
        with pytest.raises(tp.InputError, match=message):
            kernel(a, foreign(pointer, (K, N)), out=out)
    with pytest.raises(tp.InputError, match="read-only"):
        kernel(a, b, out=foreign(out.data_ptr(), (M, N), read_only=True))
    freed = b.clone()
    kernel(a, freed)
    freed.untyped_storage().resize_(0)
    for each in (kernel, tp.lower(kernel.plan)):  # after a good call, and as a first call
        with pytest.raises(tp.InputError, match="freed"):
            each(a, freed)
    assert torch.equal(kernel(a, b), expected)


@pytest.mark.parametrize("allocator", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_torch_memory_that_is_mapped_in_pieces_is_taken(torch, allocator):
    script = f"""
import torch, tileproof as tp
kernel = tp.lower(tp.plan(tp.Matmul(m=65536, n=64, k=1024, dtype="f16"), "sm_{driver.get_device().sm}"))
a, b = (torch.ones(shape, dtype=torch.float16, device="cuda") for shape in ((65536, 1024), (1024, 64)))
assert (kernel(a, b) == 1024).all()
"""
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"PYTORCH_CUDA_ALLOC_CONF": allocator}, check=True
    )


def test_the_stream_of_every_array_is_honoured_before_and_after(torch):
    a, b, expected = in_torch(torch, *operands())
    kernel, late, out = kernel_for(), torch.zeros_like(b), torch.zeros_like(expected)
    first, producer, consumer = (torch.cuda.Stream() for _ in range(3))
    kernel(a, b, out=out).zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(producer):
        torch.cuda._sleep(200_000_000)
        late.copy_(b)
    named = ((a, first), (late, producer), (out, consumer))
    x, y, z = (foreign(array.data_ptr(), tuple(array.shape), stream.cuda_stream) for array, stream in named)
    kernel(x, y, out=z)
    with torch.cuda.stream(consumer):
        assert torch.equal(out, expected)


def test_tma_rounds_tf32_to_nearest():
    if driver.get_device().sm != 90:
        pytest.skip("needs wgmma")
    op = tp.Matmul(m=64, n=64, k=64, dtype="tf32", b_layout="nk")
    kernel = tp.lower(tp.plan(op, "h100", where={"load_a": "tma", "load_b": "tma", "split_k": 1}))
    a = np.full((64, 64), 1 + 0.75 * 2**-10, np.float32)
    assert (kernel(a, np.eye(64, dtype=np.float32)) == 1 + 2**-10).all()


def test_cupy_on_a_stream_and_in_a_graph():
    cupy = pytest.importorskip("cupy")
    a, b, expected = (cupy.asarray(array.astype(np.float16)) for array in operands())
    kernel, stream = kernel_for(2), cupy.cuda.Stream(non_blocking=True)
    assert isinstance(first := kernel(a, b), cupy.ndarray) and np.array_equal(first.get(), expected.get())
    out = cupy.asarray(np.zeros((M, N), np.float16))
    cupy.cuda.Device().synchronize()
    with stream:
        stream.begin_capture()
        kernel(a, b, out=out)
        graph = stream.end_capture()
        assert not out.get().any()
        graph.launch()
    explicit = kernel(a, b, stream=stream)
    stream.synchronize()
    assert np.array_equal(out.get(), expected.get()) and np.array_equal(explicit.get(), expected.get())


def test_cupy_bfloat16():
    cupy = pytest.importorskip("cupy", minversion="14")
    a, b, product = operands()
    out = kernel_for(dtype="bf16")(*(cupy.asarray(array.astype(ml_dtypes.bfloat16)) for array in (a, b)))
    assert np.array_equal(out.get().astype(np.float32), product)


def test_jax():
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA")
    a, b, product = operands()
    x, y = (jax.numpy.asarray(array.astype(ml_dtypes.bfloat16)) for array in (a, b))
    kernel = kernel_for(dtype="bf16")
    first, second = kernel(x, y), kernel(-x, y)
    assert isinstance(first, jax.Array)
    assert np.array_equal(np.asarray(first, np.float32), product)
    assert np.array_equal(np.asarray(second, np.float32), -product)
    with pytest.raises(tp.InputError, match="tracer"):
        jax.jit(lambda x, y: kernel(x, y))(x, y)


@pytest.mark.parametrize("k", [40, 16384])
@pytest.mark.parametrize("target", ["a100", "l40s", "h100"])
@pytest.mark.parametrize("dtype", ["f32", "tf32", "f16", "bf16", "e4m3", "e5m2", "f16/f16"])
def test_every_kind_of_input_is_within_its_tolerance(dtype, target, k):
    dtype, _, acc_dtype = dtype.partition("/")
    if tp.get_target(target).arch[:5] > f"sm_{driver.get_device().sm}" or (dtype[0], target) == ("e", "a100"):
        pytest.skip("needs instructions that are not there")
    op = tp.Matmul(
        m=128, n=128, k=k, dtype=dtype, acc_dtype=acc_dtype or "f32", out_dtype="f32", b_layout="nk"
    )
    validation = tp.validate(tp.plan(op, target, where={"split_k": 1}), "gpu", verify=False, timed=False)
    assert validation.ok and sum(check.name == "result" for check in validation.checks) == 4, validation


def test_fast_accumulation_is_reported_and_fails_where_it_was_not_asked_for():
    if driver.get_device().sm != 90:
        pytest.skip("needs wgmma")
    op = tp.Matmul(m=128, n=128, k=28672, dtype="e4m3", b_layout="nk", fast_accumulation=True)
    kernel = tp.lower(tp.plan(op, "h100", where={"split_k": 1, "instruction": "wgmma_64x64x32"}))
    validation = tp.validate(kernel, "gpu", verify=False, timed=False)
    assert validation.ok and validation.error > 0.3 and "fast_accumulation" in str(validation.warnings)
    kernel.plan = replace(kernel.plan, op=op.replace(fast_accumulation=False))
    assert not tp.validate(kernel, "gpu", verify=False, timed=False, distributions=["positive"]).ok


def test_validate_and_occupancy():
    kernel = kernel_for(2)
    validation = tp.validate(kernel, "gpu", verify=False)
    assert validation.ok and validation.ran_on == driver.get_device().name, validation
    assert 0.5 < validation.time_us < 500
    assert kernel.occupancy() >= kernel.plan.resources.blocks_per_sm


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_the_reference_on_the_gpu_equals_numpy(library, monkeypatch):
    helper = getattr(float64, f"_{library}")(pytest.importorskip(library), 0)
    monkeypatch.setattr(float64, "on_gpu", lambda ordinal: helper)
    monkeypatch.setattr(comparison, "NUMPY_WORK", 1)
    for op in (
        tp.Matmul(m=9, n=8, k=7, dtype="f32", bias=True, activation="gelu", b_layout="nk"),
        tp.Attention(batch=1, heads=2, seq_q=9, seq_kv=7, head_dim=8, dtype="f16", causal=True),
    ):
        inputs = op.random_inputs()
        result = comparison.compare(op, inputs, op.reference(**inputs), gpu=0)
        assert result.error < 1e-12 and not result.sampled


def test_timing_sees_twice_the_work_as_twice_the_time(torch):
    x = torch.randn(2**25, device="cuda")
    timings = time_torch({"once": lambda _: x.neg_(), "twice": lambda _: x.neg_().neg_()}, 1, rounds=3)
    assert timings["twice"].us / timings["once"].us == pytest.approx(2, rel=0.15)


def test_tune_times_the_shortlist_once():
    op, target = kernel_for().plan.op, f"sm_{driver.get_device().sm}"
    best = tp.tune(op, target, top=2)
    assert best in tp.shortlist(op, target, top=2) and tp.tune(op, target, top=2) == best
