import os
import subprocess
import sys
from pathlib import Path

import pytest

import tileproof as tp

pytest.importorskip("triton")

MATMUL = tp.Matmul(m=512, n=512, k=512, dtype="bf16")
ATTENTION = tp.Attention(batch=2, heads=4, seq_q=512, seq_kv=512, head_dim=64, dtype="f16", causal=True)


@pytest.mark.parametrize("op", [MATMUL, ATTENTION], ids=str)
@pytest.mark.parametrize("target", ["h100", "mi300x"])
def test_a_planned_kernel_compiles_within_its_plan(op, target):
    from triton_oracle import shared_bytes

    plan = tp.plan(op, target, lowering="triton")
    kernel = tp.lower(plan)
    compiled = kernel.compile()
    assert 0 < compiled.shared_bytes <= plan.resources.shared_bytes
    assert 0 < compiled.registers <= plan.resources.registers
    assert compiled.spill_bytes == 0
    assert shared_bytes(kernel.request()) == compiled.shared_bytes, "the tests' short cut is not the compiler"


def test_the_source_stands_alone(tmp_path):
    plan = tp.plan(MATMUL, "l40s", lowering="triton", where=["tile_m == 32"])
    (tmp_path / "mine.py").write_text(tp.lower(plan).source)
    code = "import sys, mine; assert mine.CONFIG['BLOCK_M'] == 32 and 'tileproof' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def test_kernels_match_float64_in_the_interpreter():
    pytest.importorskip("torch")
    import triton_runs

    subprocess.run(
        [sys.executable, Path(triton_runs.__file__)], env={**os.environ, "TRITON_INTERPRET": "1"}, check=True
    )


def test_wrong_arguments_are_refused_before_any_launch():
    torch = pytest.importorskip("torch")
    kernel = tp.lower(
        tp.plan(tp.Matmul(m=tp.Range(1, 64), n=32, k=32, dtype="f16"), "h100", lowering="triton")
    )
    a, b = torch.zeros(8, 32, dtype=torch.float16), torch.zeros(32, 32, dtype=torch.float16)
    for inputs, named, cause in [
        ((a,), {}, "takes a, b"),
        ((a, b), {"bias": a}, "takes a, b"),
        ((a.numpy(), b), {}, "torch tensor"),
        ((a.float(), b), {}, "float16"),
        ((a.repeat(9, 1), b), {}, "outside 1..64"),
        ((a, b), {"out": b.clone()}, r"shape \(8, 32\)"),
        ((a, b.T), {}, "strides"),
        ((torch.zeros(257, dtype=torch.float16)[1:].view(8, 32), b), {}, "16-byte"),
        ((a, b), {"out": a}, "overlaps a"),
        ((a, b), {}, "on cpu"),
    ]:
        with pytest.raises(tp.InputError, match=cause):
            kernel(*inputs, **named)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "op",
    [
        tp.Matmul(m=2048, n=1024, k=512, dtype="bf16"),
        tp.Matmul(m=1000, n=257, k=333, dtype="f16", bias=True, activation="gelu", batch=2),
        tp.Matmul(m=154, n=1524, k=45, dtype="f32", a_layout="km"),
        tp.Matmul(m=512, n=512, k=256, dtype="tf32", b_layout="nk"),
        tp.Matmul(m=tp.Range(1, 1024), n=512, k=512, dtype="e4m3", b_layout="nk"),
        tp.Matmul(m=300, n=256, k=512, dtype="i8"),
        tp.Attention(
            batch=2, heads=8, kv_heads=2, seq_q=1024, seq_kv=1024, head_dim=128, dtype="bf16", causal=True
        ),
        tp.Attention(
            batch=1, heads=3, seq_q=300, seq_kv=201, head_dim=80, head_dim_v=64, dtype="f16", causal=True
        ),
        tp.Attention(batch=2, heads=2, seq_q=256, seq_kv=1000, head_dim=64, dtype="e4m3"),
    ],
    ids=str,
)
def test_kernels_match_float64_on_the_gpu(op):
    torch = pytest.importorskip("torch")
    from triton_runs import assert_correct

    arch = "sm_{}{}".format(*torch.cuda.get_device_capability())
    if op.dtype == "e4m3" and arch in ("sm_80", "sm_86"):
        pytest.skip("this GPU has no e4m3")
    assert_correct(op, arch, "cuda")


def test_relu_compiles_to_the_maximum_that_passes_nan():
    from triton_oracle import allocate

    op = tp.Matmul(m=32, n=32, k=32, dtype="f16", activation="relu")
    text = str(allocate(tp.lower(tp.plan(op, "a100", lowering="triton")).request()))
    assert "arith.maximumf" in text and "arith.maxnumf" not in text
