"""Four lanes take turns to load a scale that they share, even where the tensor ends among them."""

import pytest

import tileproof as tp
from tileproof.planner.tools.validation.comparison import compare

CASES = {
    "along n": (
        "sum(a[m,k] * sa[m,k//128] * b[n,k] * sb[n//128,k//128])",
        ({"m": 16, "n": 130, "k": 256}, "e4m3", None, {"sa": "f32", "sb": "f32"}),
        {"tile_k": 128},
    ),
    "along k": (
        "sum(x[m,k] * w[n,k] * s[n,k//128])",
        ({"m": 16, "n": 32, "k": 130}, "bf16", None, {"w": "i8"}),
        {"tile_k": 128, "convert_b": "registers"},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_no_step_loses_its_scale(case):
    formula, given, where = CASES[case]
    op = tp.Compute(f"out[m,n] = {formula}", *given)
    kernel = tp.lower(tp.plan(op, "l40s", where=where | {"split_k": 1, "repack_b": 0}))
    inputs = op.random_inputs()
    assert compare(op, inputs, kernel.simulate(**inputs)).check().outcome == "passed"
