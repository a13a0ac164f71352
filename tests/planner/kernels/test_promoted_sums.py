"""Several promoted sums in a loop of one step: ptxas takes one for another unless a branch parts them."""

import subprocess
from pathlib import Path

import pytest
from matmul_settings import RING, loads, tile

import tileproof as tp
from tileproof.planner.runtime.compiler import compile_source

ONE_STEP = RING.of(n=96, k=256, dtype="e4m3", b_layout="nk").but(
    tile(64, 96), loads("tma", 16), tile_k=256, instruction="wgmma_64x24x32", store="direct"
)


@pytest.mark.parametrize("rows, grid_order", [(64, "flat"), (64 * 2000, "persistent")])
def test_ptxas_adds_every_result(rows, grid_order, tmp_path):
    setting = ONE_STEP.of(m=rows).but(grid_order=grid_order)
    assert setting.broken() == []
    (cubin := tmp_path / "kernel.cubin").write_bytes(compile_source(setting.kernel().source, "sm_90a").cubin)
    tools = Path(pytest.importorskip("triton").__file__).parent / "backends/nvidia/bin"
    code = subprocess.run([tools / "nvdisasm", cubin], capture_output=True, text=True, check=True).stdout
    added = [after_wait.count("FADD") for after_wait in code.split("WARPGROUP.DEPBAR")[1:]]
    assert added == [12] * (96 // 24) * (256 // 128)
    assert "part_results" not in RING.kernel().source


def test_that_costs_a_full_tile_no_spill():
    formula = "out[m,n] = sum(a[m,k] * sa[m,k//128] * b[n,k] * sb[n//128,k//128])"
    op = tp.Compute(formula, dict.fromkeys("mnk", 4096), "e4m3", dtypes={"sa": "f32", "sb": "f32"})
    where = {"tile_m": 128, "tile_n": 256, "instruction": "wgmma_64x128x32"}
    assert tp.lower(tp.plan(op, "h100", where=where)).compile().spill_bytes == 0


@pytest.mark.gpu
def test_every_sum_is_its_own_on_a_gpu():
    report = tp.validate(ONE_STEP.kernel(), "gpu", timed=False)
    assert report.ok, str(report)
