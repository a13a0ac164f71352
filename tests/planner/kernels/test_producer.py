"""What a ring's producer does for speed alone: none of it may change a result."""

import pytest
from matmul_settings import RING

import tileproof as tp
from tileproof.planner.analysis.simulator import tma
from tileproof.planner.search.plans.plan import make_plan
from tileproof.planner.tools.validation.comparison import compare

RAGGED = {
    "both sides": RING.of(m=88, n=40, k=64, b_layout="nk"),
    "off an atom": RING.of(m=75, n=56, k=64, b_layout="nk", batch=2),
    "whole shares outside": RING.of(m=136, n=72, k=64, b_layout="nk").but(cluster_m=2, cluster_n=2),
}


def kernel_of(setting):
    return tp.lower(make_plan(setting.op, tp.get_target("h100"), "cuda", setting.schedule))


@pytest.mark.parametrize("case", RAGGED)
def test_ragged_tiles_are_loaded_from_inside_the_tensor(case, monkeypatch):
    overlap, filled = tma._Box.overlap, []

    def watched(box, strand, corner, lane):
        filled.append(corner[-2] + box.shape[-2] - box.memory.elements.shape[-2])
        return overlap(box, strand, corner, lane)

    monkeypatch.setattr(tma._Box, "overlap", watched)
    kernel, op = kernel_of(RAGGED[case]), RAGGED[case].op
    inputs = op.random_inputs()
    assert compare(op, inputs, kernel.simulate(**inputs, detect_races=True)).check().outcome == "passed"
    assert max(filled) == -op.m % 8


def test_the_thread_that_loads_is_elected():
    body = kernel_of(RING.of(m=64, n=256, k=1024)).source.partition("__global__")[2]
    assert "elect_first_lane()" in body.rpartition("tma_load_2d(")[0]


def test_ragged_rows_that_merge_two_axes():
    op = tp.Compute("out[z,m,n] = sum(a[z,m,k] * b[n,k])", {"z": 3, "m": 45, "n": 32, "k": 64}, "bf16")
    kernel = tp.lower(tp.plan(op, "h100", where={"load_a": "tma", "tile_m": 64, "tile_n": 32}))
    inputs = op.random_inputs()
    assert compare(op, inputs, kernel.simulate(**inputs)).check().outcome == "passed"
