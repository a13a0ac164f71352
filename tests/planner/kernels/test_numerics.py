"""Infinities, NaNs, huge scores and rounding, against float64."""

import numpy as np
import pytest
from attention_cases import attention_reference, relative_error

import tileproof as tp
from tileproof.planner.ir import statements as s
from tileproof.planner.ir.program import all_statements
from tileproof.planner.tools.validation.comparison import compare


def kernel(op, target="a100", **where):
    return tp.lower(tp.plan(op, target, where=where))


@pytest.mark.parametrize("split_k", [1, 2])
@pytest.mark.parametrize(
    ("activation", "expected"),
    [
        ("relu", [np.nan, np.inf, 0, 3e38]),
        ("gelu", [np.nan, np.inf, 0, 3e38]),
        ("silu", [np.nan, np.inf, np.nan, 3e38]),
    ],
)
def test_activations_at_the_ends_of_the_range(activation, expected, split_k):
    a = np.zeros((4, 64), np.float32)
    a[:, 0] = np.nan, np.inf, -np.inf, 3e38
    op = tp.Matmul(m=4, n=1, k=64, dtype="f32", activation=activation)
    out = kernel(op, split_k=split_k).simulate(a, np.ones((64, 1), np.float32))
    np.testing.assert_allclose(out[:, 0], expected, rtol=1e-6)
    if activation == "silu":
        np.testing.assert_allclose(op.reference(a, np.ones((64, 1), np.float32))[:, 0], expected, rtol=1e-6)


def test_a_nan_key_or_sink_makes_its_head_nan_and_no_other():
    op = tp.Attention(batch=1, heads=3, seq_q=4, seq_kv=16, head_dim=32, dtype="bf16", sinks=True, lse=True)
    inputs = op.random_inputs()
    inputs["k"][0, 0, 3, 0] = inputs["sinks"][1] = np.nan
    for result in (*kernel(op).simulate(**inputs), *op.reference(**inputs)):
        assert np.isnan(result[0, :2]).all() and np.isfinite(result[0, 2]).all()


@pytest.mark.parametrize("target", ["a100", "h100"])
@pytest.mark.parametrize(
    ("size", "scale"), [(60000, None), (-60000, None), (1, 1e9), (1, 2.0**64), (1, 2.0**-64)]
)
def test_attention_is_right_where_scaled_scores_are_huge_or_tiny(size, scale, target):
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((1, 1, length, 32)).astype(np.float16) for length in (20, 150, 150))
    if abs(size) > 1:  # with no two scores of a row alike, and for a negative size all far below zero
        q, k = np.float16(size) * np.tanh(abs(q)), np.float16(abs(size)) * np.tanh(abs(k))
    op = tp.Attention(
        batch=1, heads=1, seq_q=20, seq_kv=150, head_dim=32, dtype="f16", scale=scale, causal=True
    )
    assert (
        relative_error(kernel(op, target, tile_kv=64).simulate(q, k, v), attention_reference(op, q, k, v))
        < 1e-3
    )


@pytest.mark.parametrize("target", ["a100", "h100"])
def test_attention_is_right_however_fast_a_rows_scores_rise(target):
    """Keys are taken last first. From one step to the next, the rows' exponents rise by -3 to 20."""
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((1, 1, length, 32)).astype(np.float16) for length in (24, 160, 160))
    q[..., 0], k[..., 0] = rng.permutation(np.arange(-3, 21)), np.arange(160)[::-1] // 32 * 8 * np.log(2)
    op = tp.Attention(batch=1, heads=1, seq_q=24, seq_kv=160, head_dim=32, dtype="f16", scale=1 / 8)
    out = kernel(op, target, tile_kv=32, split_kv=1).simulate(q, k, v)
    assert relative_error(out, attention_reference(op, q, k, v)) < 6e-4


@pytest.mark.parametrize("scale", [1e39, 1e-39, 0.0, float("nan")])
def test_a_scale_that_f32_cannot_carry_is_refused(scale):
    with pytest.raises(tp.InputError, match="scale must be"):
        tp.Attention(batch=1, heads=1, seq_q=1, seq_kv=1, head_dim=32, dtype="f16", scale=scale)


@pytest.mark.parametrize("family", ["wgmma", "mma"])
@pytest.mark.parametrize(
    "path",
    [
        {"load_a": "tma"},
        {"load_a": "async"},
        {"load_a": "sync", "repack_a": 0},
        {"repack_a": 1, "producer_warps": 0},
    ],
    ids=str,
)
def test_tf32_operands_are_rounded_on_every_path(family, path):
    """Cutting off the low bits instead would make every product of positive numbers 7e-4 too small."""
    a, b = np.random.default_rng(0).uniform(1, 2, (2, 64, 64)).astype(np.float32)
    op = tp.Matmul(m=64, n=64, k=64, dtype="tf32", b_layout="nk")
    built = kernel(op, "h100", family=family, **path)
    assert abs(np.mean(built.simulate(a, b.T, detect_races=True) / (a.astype(float) @ b.T) - 1)) < 3e-5
    assert tp.verify(built).ok


def longest_sum(body, terms=1):
    """The most terms that FP8 instructions add up before an ordinary addition, counting unrolled loops only."""
    longest = 0
    for item in body:
        if isinstance(item, s.Mma | s.Wgmma):
            longest = max(longest, terms * item.instruction.k)
        elif isinstance(item, s.For) and any(
            isinstance(inner, s.Assign) and inner.target.dtype == "f32" for inner in all_statements(item.body)
        ):
            longest = max(longest, longest_sum(item.body))
        elif isinstance(item, s.For):
            longest = max(
                longest, longest_sum(item.body, terms * int(item.stop - item.start) // int(item.step))
            )
        else:
            longest = max(longest, longest_sum(getattr(item, "body", ()), terms))
    return longest


@pytest.mark.parametrize(("target", "tile_k"), [("h100", 128), ("h100", 256), ("h100", 160), ("l40s", 128)])
def test_fp8_sums_leave_the_tensor_cores_after_128_terms(target, tile_k):
    op = tp.Matmul(m=64, n=8, k=1280, dtype="e4m3", b_layout="nk", out_dtype="f32")
    where = {
        "tile_m": 64,
        "tile_n": 8,
        "tile_k": tile_k,
        "split_k": 1,
        "family": "wgmma" if target == "h100" else "mma",
    }
    promoted, fast = (kernel(op.replace(fast_accumulation=x), target, **where) for x in (False, True))
    assert 0 < longest_sum(promoted.ir.programs[0].body) <= 128 < longest_sum(fast.ir.programs[0].body)
    inputs = op.random_inputs()
    assert relative_error(promoted.simulate(**inputs, detect_races=True), op.reference(**inputs)) < 1e-6
    assert tp.verify(promoted).ok


def test_fast_accumulation_is_only_for_fp8():
    with pytest.raises(tp.InputError, match="e4m3 and e5m2"):
        tp.Matmul(m=1, n=1, k=1, dtype="bf16", fast_accumulation=True)


def test_an_f16_accumulator_may_round_among_its_subnormals():
    op = tp.Matmul(m=16, n=8, k=1, dtype="f16", acc_dtype="f16", out_dtype="f32")
    inputs = {"a": np.full((16, 1), 5.6e-4, np.float16), "b": np.full((1, 8), 5.6e-4, np.float16)}
    rounded = op.reference(**inputs).astype(np.float16).astype(np.float32)
    assert compare(op, inputs, rounded).check().outcome == "passed"
    assert compare(op, inputs, rounded * 2).check().outcome == "failed"
