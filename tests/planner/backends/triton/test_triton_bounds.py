"""The rules against Triton's compiler. benchmarks/triton_sweep.py does the same on many more configs."""

import random

import pytest
from config_files import entry, write

import tileproof as tp
from tileproof.planner.backends.triton.releases import installed_version
from tileproof.planner.tools.configs.keywords import triton_options

pytest.importorskip("triton")

import triton_oracle as oracle
from triton_cases import KINDS

MATMUL = tp.Matmul(m=4096, n=4096, k=4096, dtype="f16")
USUAL = {"tile_m": 128, "tile_n": 128, "tile_k": 64, "warps": 4, "stages": 3}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_90", "sm_100", "gfx942", "gfx950", "gfx1201"])
@pytest.mark.sample(ids=["sm_90", "gfx950-matmul", "gfx942-experts", "sm_89-attention", "sm_100-matmul"])
def test_the_compiler_stays_within_the_bounds(kind, arch):
    case = KINDS[kind](random.Random(f"{kind} {arch}"), tp.get_target(arch))
    assert not case.wrong_verdict and not case.outside_bounds, case


@pytest.mark.parametrize(
    ("arch", "op", "changes"),
    [
        ("sm_89", MATMUL, {}),
        ("sm_89", MATMUL, {"stages": 1}),
        ("sm_90", MATMUL, {}),
        ("sm_90", MATMUL, {"tile_m": 32}),
        ("sm_90", MATMUL, {"warps": 2}),
        ("sm_90", tp.Matmul(m=4096, n=4096, k=4096, dtype="e4m3"), {}),
        ("sm_90", tp.Matmul(m=4096, n=4096, k=4096, dtype="e4m3", b_layout="nk"), {}),
        ("gfx942", MATMUL, {"stages": 1}),
        ("gfx950", MATMUL, {"stages": 2}),
    ],
)
def test_each_way_of_buffering_has_an_exact_figure(arch, op, changes):
    verdict = tp.check(op, arch, USUAL | changes, lowering="triton")
    compiled = oracle.shared_bytes(oracle.request_for("tutorial", op, tp.get_target(arch), USUAL | changes))
    assert (verdict.status, verdict.exact, verdict.resources.shared_bytes) == ("feasible", True, compiled)


@pytest.mark.parametrize("setting", ["0", "1"])
@pytest.mark.parametrize(("dtype", "layout", "rows"), [("bf16", "kn", 16), ("e4m3", "nk", 128)])
def test_asynchronous_copies_follow_their_setting(monkeypatch, setting, dtype, layout, rows):
    monkeypatch.setenv("TRITON_HIP_USE_ASYNC_COPY", setting)
    op, schedule = tp.Matmul(m=4096, n=4096, k=4096, dtype=dtype, b_layout=layout), USUAL | {"tile_m": rows}
    compiled = oracle.shared_bytes(oracle.request_for("plain", op, tp.get_target("gfx950"), schedule))
    verdict = tp.check(op, "gfx950", schedule, lowering="triton")
    assert (verdict.exact, verdict.resources.shared_bytes) == (True, compiled)


def test_asynchronous_copies_forced_on_a_gpu_without_them_are_not_called_feasible(monkeypatch):
    monkeypatch.setenv("TRITON_HIP_USE_ASYNC_COPY", "1")
    schedule = {"tile_m": 64, "tile_n": 64, "tile_k": 32, "warps": 4, "stages": 2}
    assert tp.check(MATMUL, "gfx1201", schedule, lowering="triton").status == "unknown"
    with pytest.raises(tp.CompileError):
        oracle.request_for("lowered", MATMUL, tp.get_target("gfx1201"), schedule).compile()


@pytest.mark.parametrize("arch", ["sm_90", "gfx942"])
def test_the_options_that_lint_lets_through_are_tritons(arch):
    target = tp.get_target(arch)
    assert (
        set(triton_options(target)) <= vars(oracle.request_for("plain", MATMUL, target, USUAL).options).keys()
    )


def test_offsets_that_pass_through_lds_are_counted():
    op, target = tp.Matmul(m=4096, n=1000, k=4096, dtype="e5m2"), tp.get_target("gfx942")
    schedule = {"tile_m": 64, "tile_n": 32, "tile_k": 128, "warps": 16, "stages": 3}
    compiled = oracle.shared_bytes(oracle.request_for("lowered", op, target, schedule))
    assert compiled <= tp.check(op, target, schedule, lowering="triton").resources.shared_bytes
    assert compiled > 2 * (64 + 32) * 128 or installed_version() != "3.6"


@pytest.mark.parametrize(
    ("kind", "scales", "sizes"),
    [("int4_w4a16", "packed", (32, 64, 32, 4, 3)), ("fp8_w8a8", "block", (128, 128, 32, 2, 2))],
)
def test_scales_that_pass_through_lds_are_counted(tmp_path, kind, scales, sizes):
    schedule = dict(zip(USUAL, sizes, strict=True))
    path = write(
        tmp_path, "AMD_Instinct_MI300X", {"1": entry(*sizes)}, f",dtype={kind},block_shape=[128, 128]"
    )
    (linted,) = tp.lint_configs(path).files[0].entries
    compiled = oracle.shared_bytes(
        oracle.expert_request(kind, scales, False, tp.get_target("gfx942"), schedule)
    )
    assert linted.least_shared_bytes <= compiled <= linted.most_shared_bytes


@pytest.mark.parametrize(
    ("arch", "dtype", "kind", "sizes"),
    [
        ("sm_89", "i8", ("int8_w8a8", "channel"), (16, 64, 32, 8, 1)),  # B stays in registers
        ("sm_90", "e4m3", ("fp8_w8a8", "block"), (32, 128, 256, 1, 1)),  # a lone warp holds both
        ("sm_100", "e4m3", ("fp8_w8a8", "block"), (64, 16, 32, 8, 5)),  # only A has a ring
    ],
)
def test_a_buffer_that_triton_does_without_is_not_counted(arch, dtype, kind, sizes):
    op, target = tp.Matmul(m=4096, n=4096, k=4096, dtype=dtype, b_layout="nk"), tp.get_target(arch)
    schedule = dict(zip(USUAL, sizes, strict=True))
    compiled = oracle.shared_bytes(oracle.expert_request(*kind, False, target, schedule))
    assert tp.check(op, target, schedule, lowering="triton", where=[f"least_shared_bytes <= {compiled}"])


def test_where_the_kernel_decides_the_verdict_is_unknown():
    """Rows of 4,104 elements are pipelined if that size is a constant, and not if it is an argument."""
    op, schedule = tp.Matmul(m=4096, n=4104, k=4104, dtype="f16"), USUAL | {"stages": 5}
    target = tp.get_target("l40s")
    argument, constant = (
        oracle.shared_bytes(oracle.request_for(style, op, target, schedule))
        for style in ("tutorial", "constant")
    )
    assert argument <= target.limits.shared_per_block < constant
    verdict = tp.check(op, target, schedule, lowering="triton")
    assert (verdict.status, verdict.exact) == ("unknown", False)


@pytest.mark.parametrize(
    ("rule", "arch", "op", "changes", "complaint"),
    [
        ("tile_m_power_of_two", "sm_90", MATMUL, {"tile_m": 96}, "power of 2"),
        ("warps_power_of_two", "gfx942", MATMUL, {"warps": 3}, "power of 2"),
        ("dot_depth", "sm_80", MATMUL, {"tile_k": 8}, "K >= 16"),
        (
            "tensor_elements",
            "sm_90",
            MATMUL,
            {"tile_m": 2048, "tile_n": 1024, "tile_k": 16, "stages": 1},
            "numel",
        ),
        ("operand_type", "sm_80", tp.Matmul(m=512, n=512, k=512, dtype="e4m3"), {}, "not supported"),
    ],
)
def test_the_compiler_refuses_what_a_rule_refuses(rule, arch, op, changes, complaint):
    verdict = tp.check(op, arch, USUAL | changes, lowering="triton")
    assert [conflict[0].id for conflict in verdict.explanation.conflicts] == [rule]
    with pytest.raises((tp.CompileError, tp.InputError), match=complaint):
        oracle.request_for("lowered", op, tp.get_target(arch), USUAL | changes).compile()


def test_tensor_memory_is_counted_as_the_compiler_counts_it(capfd):
    full, over = (USUAL | {"tile_m": rows, "tile_n": 256, "tile_k": 16, "warps": 8} for rows in (256, 512))
    target = tp.get_target("b200")
    assert tp.check(MATMUL, target, full, lowering="triton")
    module = oracle.allocate(oracle.request_for("plain", MATMUL, target, full))
    assert module.get_int_attr("ttg.tensor_memory_size") == 512
    rule = tp.check(MATMUL, target, over, lowering="triton").explanation.conflict[0]
    assert (rule.id, rule.needed) == ("tensor_memory", 1024)
    try:
        module = oracle.allocate(oracle.request_for("plain", MATMUL, target, over))
        assert module.get_int_attr("ttg.tensor_memory_size") == 1024
    except RuntimeError:  # older versions stop there
        assert "but got 1024" in capfd.readouterr().err
