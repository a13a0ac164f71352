"""What is checked before a GPU is looked for, by a call and by a simulation alike."""

import pickle

import numpy as np
import pytest

import tileproof as tp
from tileproof import ir
from tileproof.planner.analysis.simulator import sampling
from tileproof.planner.backends.cuda import kernel as cuda_kernel
from tileproof.planner.ir.signature import Signature, check_pointers


def adder(rows=None):
    """out[i, j] = x[i, j] + y[j], where x has padded rows."""
    rows = ir.size("rows", 2, 8, 2) if rows is None else rows
    k = ir.KernelBuilder("add", grid=rows, block=3)
    x, y, out = (
        k.input("x", "f32", (rows, 3), (8, 1)),
        k.input("y", "f32", 3),
        k.output("out", "f32", (rows, 3)),
    )
    k.write(out[k.block_x, k.thread_x], k.read(x[k.block_x, k.thread_x]) + k.read(y[k.thread_x]))
    return k.kernel()


X, Y = np.arange(12, dtype=np.float32).reshape(4, 3), np.ones(3, np.float32)


@pytest.mark.parametrize("method", ["__call__", "simulate"])
@pytest.mark.parametrize(
    ("inputs", "named", "message"),
    [
        ((X,), {}, "y was not given"),
        ((X, Y, X), {}, "pass an output as out="),
        ((X, Y), {"y": Y.copy()}, "y was given twice"),
        ((X, Y), {"outt": X}, "did you mean 'out'"),
        ((X.tolist(), Y), {}, "list"),
        ((X.astype(np.float64), Y), {}, "x has type float64, but the kernel takes f32"),
        ((X.astype(">f4"), Y), {}, "x has type >f4"),
        ((X[:, :2], Y), {}, r"x has shape \(4, 2\), but the kernel takes \(4, 3\)"),
        ((X[None], Y), {}, r"x has shape \(1, 4, 3\)"),
        ((X[:3], Y), {}, r"rows = 3, outside .* 2\.\.8 in steps of 2"),
        ((X[:0], Y), {}, "rows = 0, outside"),
        ((X, Y), {"out": X[:2].copy()}, r"out has shape \(2, 3\), but the kernel takes \(4, 3\)"),
        ((X, Y), {"out": np.broadcast_to(Y, (4, 3))}, "out is read-only"),
    ],
)
def test_a_mistake_is_named(no_gpu, method, inputs, named, message):
    with pytest.raises(tp.InputError, match=message):
        getattr(adder(), method)(*inputs, **named)


def test_a_torch_tensor_on_the_cpu_is_refused(no_gpu):
    torch = pytest.importorskip("torch")
    with pytest.raises(tp.InputError, match="x is on the device cpu"):
        adder()(torch.from_numpy(X), torch.from_numpy(Y))


def test_strides_matter_only_on_axes_that_have_a_second_element():
    Signature(adder(1).ir).place({})["x"].check_strides((3, 1))
    with pytest.raises(tp.InputError, match=r"x has strides \(3, 1\), but .* \(8, 1\)"):
        Signature(adder(2).ir).place({})["x"].check_strides((3, 1))


def test_the_last_row_needs_no_padding():
    placed = Signature(adder(2).ir).place({})
    assert placed["x"].nbytes == (8 + 3) * 4
    check_pointers([placed["x"], placed["out"]], [0, 48])
    with pytest.raises(tp.InputError, match="out overlaps x"):
        check_pointers([placed["x"], placed["out"]], [0, 32])


def test_a_size_is_found_from_a_packed_extent():
    k = ir.KernelBuilder("packed", grid=1, block=1)
    k.input("data", "u8", ir.size("k", 32, 4096, 32) // 2)
    signature = Signature(k.module())
    assert signature.read_sizes({"data": (48,)}) == {"k": 96}
    with pytest.raises(tp.InputError, match="outside"):
        signature.read_sizes({"data": (50,)})


def test_simulate_returns_or_fills_the_output():
    kernel, out = adder(), np.zeros_like(X)
    assert kernel.source and np.array_equal(pickle.loads(pickle.dumps(kernel)).simulate(X, y=Y), X + 1)
    assert kernel.simulate(X, Y, out=out) is out and np.array_equal(out, X + 1)


@pytest.mark.parametrize("deferred", [0, 1])
def test_a_sampled_simulation_warns_and_marks_what_it_left_out(deferred, monkeypatch):
    monkeypatch.setattr(cuda_kernel, "SIMULATED_WHOLE", 2048 * 2048)
    monkeypatch.setattr(sampling, "_WHOLE_LIMIT", 0.05)
    monkeypatch.setattr(sampling, "_SAMPLE_BUDGET", 0.05)
    where = {"defer_store": deferred, "grid_order": "persistent", "tile_m": 128, "tile_n": 128}
    kernel = tp.lower(tp.plan(tp.Matmul(m=2048, n=2048, k=256, dtype="f16"), "h100", where=where))
    with pytest.warns(cuda_kernel.SampledSimulation, match="sample=False"):
        out = kernel.simulate(np.ones((2048, 256), np.float16), np.ones((256, 2048), np.float16))
    computed = ~np.isnan(out)
    assert 0 < computed.mean() < 0.1 and (out[computed] == 256).all()
