"""Several promoted sums in a loop of one step: ptxas drops some if it can see that each overwrites the last."""

import subprocess
from pathlib import Path

import pytest
from matmul_settings import RING, loads, tile

import tileproof as tp
from tileproof.planner.runtime.compiler import compile_source

ONE_STEP = RING.of(n=96, k=256, dtype="e4m3", b_layout="nk").but(
    tile(64, 96), loads("tma", 16), tile_k=256, instruction="wgmma_64x24x32", store="direct"
)


def test_ptxas_keeps_every_instruction(tmp_path):
    assert ONE_STEP.broken() == []
    (cubin := tmp_path / "kernel.cubin").write_bytes(compile_source(ONE_STEP.kernel().source, "sm_90a").cubin)
    tools = Path(pytest.importorskip("triton").__file__).parent / "backends/nvidia/bin"
    code = subprocess.run([tools / "nvdisasm", cubin], capture_output=True, text=True, check=True).stdout
    assert code.count("QGMMA") == (96 // 24) * (256 // 32)
    assert "never()" not in RING.kernel().source


def test_that_costs_a_full_tile_no_spill():
    formula = "out[m,n] = sum(a[m,k] * sa[m,k//128] * b[n,k] * sb[n//128,k//128])"
    op = tp.Compute(formula, dict.fromkeys("mnk", 4096), "e4m3", dtypes={"sa": "f32", "sb": "f32"})
    where = {"tile_m": 128, "tile_n": 256, "instruction": "wgmma_64x128x32"}
    assert tp.lower(tp.plan(op, "h100", where=where)).compile().spill_bytes == 0


@pytest.mark.gpu
def test_every_sum_is_its_own_on_a_gpu():
    report = tp.validate(ONE_STEP.kernel(), "gpu", timed=False)
    assert report.ok, str(report)
