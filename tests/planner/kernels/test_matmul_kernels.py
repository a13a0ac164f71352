"""Generated matmul kernels against float64, the simulator's own bookkeeping, and the compiler."""

import math

import numpy as np
import pytest
from matmul_cases import KINDS, random_plan

import tileproof as tp
from tileproof.planner.analysis.simulator import simulate
from tileproof.planner.operations.inputs import DISTRIBUTIONS
from tileproof.planner.tools.validation.comparison import compare

NVIDIA = sorted({target.arch for target in tp.list_targets() if target.vendor == "nvidia"})


@pytest.mark.parametrize("seed", range(5 * len(KINDS)))
@pytest.mark.sample(len(KINDS))
def test_a_seeded_plan_is_right_and_within_its_resources(seed):
    plan = random_plan(seed)
    report = tp.validate(plan, "simulator", seed=seed, verify=False, distributions=[DISTRIBUTIONS[seed % 4]])
    assert report.ok and not report.sampled, str(report)
    assert report.compiled.shared_bytes == plan.resources.shared_bytes
    assert report.compiled.registers <= plan.resources.registers


@pytest.mark.parametrize("seed", range(1000, 1000 + len(KINDS)))
def test_a_block_runs_without_a_race(seed):
    plan = random_plan(seed)
    inputs = plan.op.random_inputs(seed)
    run = simulate(tp.lower(plan).ir, inputs, target=plan.target, blocks=[0], detect_races=True)
    assert run.covered["out"].any() or plan.schedule.split_k > 1


@pytest.mark.parametrize(
    "shape",
    [(2048, 2048, 2048), (4096, 4096, 4096), (8192, 8192, 8192), (16, 4096, 4096), (4097, 4097, 4097)],
)
@pytest.mark.parametrize("target", ["h100", "a100"])
@pytest.mark.sample(ids=["shape1", "h100-shape3", "h100-shape4"])
def test_a_first_choice_neither_spills_nor_serialises(shape, target):
    plan = tp.plan(tp.Matmul(**dict(zip("mnk", shape, strict=True)), dtype="bf16"), target)
    compiled = tp.lower(plan).compile()
    assert (compiled.spill_bytes, compiled.warnings) == (0, ())
    assert compiled.registers <= plan.resources.registers


@pytest.mark.parametrize("target", NVIDIA)
@pytest.mark.parametrize("dtype", ["f16", "f32", "e4m3"])
@pytest.mark.sample(ids=["f16-", "f32-sm_75", "e4m3-sm_80", "e4m3-sm_89"])
def test_every_target_gets_a_kernel_unless_it_lacks_the_type(target, dtype):
    op = tp.Matmul(m=33, n=50, k=70, dtype=dtype, bias=True)
    if dtype == "e4m3" and tp.get_target(target).arch in ("sm_75", "sm_80", "sm_86", "sm_87"):
        with pytest.raises(tp.Infeasible, match="instruction_exists"):
            tp.plan(op, target)
    else:
        report = tp.validate(tp.plan(op, target), "simulator", verify=False, distributions=["normal"])
        assert report.ok, str(report)


@pytest.mark.parametrize(
    "target, dtype, where",
    [
        ("h100", "bf16", {}),
        ("h100", "f16", {"tile_m": 128, "tile_n": 256, "cluster_m": 2}),
        ("h100", "bf16", {"family": "wgmma", "load_a": "async", "store": "tma", "swap": 0}),
        ("a100", "f16", {}),
        ("l40s", "bf16", {"swizzle": 0, "padding": 16, "store": "staged", "reuse_shared": 0}),
        ("l40s", "f32", {}),
    ],
)
def test_the_highest_shared_byte_touched_is_the_planned_figure(target, dtype, where):
    plan = tp.plan(tp.Matmul(m=256, n=256, k=1024, dtype=dtype), target, where=where)
    run = simulate(tp.lower(plan).ir, plan.op.random_inputs(), blocks=[0])
    assert 0 <= plan.resources.shared_bytes - run.shared_high_water["matmul"] <= 16


def test_one_kernel_serves_a_range_of_sizes():
    op = tp.Matmul(m=tp.Range(1, 8192), n=tp.Range(8, 512, multiple_of=8), k=tp.Range(1, 300), dtype="f16")
    for target in ("h100", "l40s"):
        kernel = tp.lower(tp.plan(op, target))
        for m, n, k in ((1, 8, 1), (129, 264, 77), (300, 40, 300)):
            fixed = op.replace(m=m, n=n, k=k)
            inputs = fixed.random_inputs()
            assert compare(fixed, inputs, kernel.simulate(**inputs)).check().outcome == "passed"
        with pytest.raises(tp.InputError, match=r"8,?192"):
            kernel.simulate(np.zeros((8193, 4), np.float16), np.zeros((4, 8), np.float16))


def test_gelu_is_the_erf_form_to_within_rounding():
    x = np.linspace(-40, 40, 4096, dtype=np.float32)[:, None]
    kernel = tp.lower(tp.plan(tp.Matmul(m=len(x), n=1, k=1, dtype="f32", activation="gelu"), "a100"))
    exact = np.array([value * (1 + math.erf(value / math.sqrt(2))) / 2 for value in x[:, 0].astype(float)])
    got = kernel.simulate(x, np.ones((1, 1), np.float32))[:, 0]
    np.testing.assert_allclose(got, exact, rtol=2e-7, atol=7e-7)


def test_split_k_states_its_workspace():
    plan = tp.plan(tp.Matmul(m=100, n=72, k=4096, dtype="bf16"), "h100", where={"split_k": 6, "cluster_k": 1})
    (partials,) = (tensor for tensor in tp.lower(plan).ir.tensors if tensor.role == "workspace")
    assert plan.resources.workspace_bytes == int(partials.nbytes) == 6 * 100 * 72 * 4
