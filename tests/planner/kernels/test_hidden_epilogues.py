"""Ping-pong and deferred stores, which hide an epilogue under the next tile: results, proofs and choices."""

from dataclasses import replace

import pytest
from matmul_cases import few_sms
from mutations import mutants, swapped
from verified_families import simulated

import tileproof as tp
from tileproof.ir import maximum, size
from tileproof.planner.analysis.simulator import SimulationFault, simulate
from tileproof.planner.ir import statements as s
from tileproof.planner.ir.program import all_statements
from tileproof.planner.tools.validation.comparison import compare

SMALL = {"ping_pong": 1, "tile_m": 64, "tile_n": 32, "tile_k": 32, "instruction": "wgmma_64x32x16"}
SMALL |= {"stages": 3, "split_k": 1, "cluster_m": 1, "cluster_n": 1, "warps": 12, "registers": 168}
DEFERRED = {"ping_pong": 0, "defer_store": 1, "tile_n": 96, "instruction": "wgmma_64x96x16"}
DEFERRED |= {"warps": 5, "registers": 255, "store": "tma"}
PLAIN = tp.Matmul(m=130, n=96, k=128, dtype="bf16")
SWIGLU = "out[m,n] = silu(sum(x[m,k] * gate[n,k])) * sum(x[m,k] * up[n,k])"
CASES = {
    "multicast": (tp.Matmul(m=100, n=96, k=64, dtype="bf16"), {"cluster_m": 2, "store": "tma"}),
    "three warpgroups and uneven slices": (PLAIN, {"warps": 13, "registers": 128, "split_k": 3}),
    "deferred swiglu": (tp.Compute(SWIGLU, {"m": 100, "n": 200, "k": 96}, "bf16"), DEFERRED),
    "grouped": (tp.GroupedMatmul(3, 100, 64, 64, "bf16"), {}),
}


def kernel_of(op, **pins):
    return tp.lower(tp.plan(op, few_sms("h100"), where=SMALL | pins))


@pytest.mark.parametrize("case", CASES)
@pytest.mark.sample(but=["multicast"])
def test_it_is_proved_and_agrees_with_the_reference(case):
    op, pins = CASES[case]
    kernel, inputs = kernel_of(op, **pins), op.random_inputs()
    assert tp.verify(kernel).ok
    run = simulate(kernel.ir, inputs, sample=False, detect_races=True)
    assert compare(op, inputs, run.outputs["out"]).check().outcome == "passed"


@pytest.mark.parametrize("pins", [{"store": "direct"}, DEFERRED], ids=["ping-pong", "deferred"])
def test_it_is_proved_for_any_number_of_tiles_and_steps(pins):
    op = tp.Matmul(m=tp.Range(1, 1024), n=384, k=tp.Range(96, 8192, 32), dtype="bf16")
    report = tp.verify(kernel_of(op, stages=2, **pins))
    assert report.ok, str(report)


@pytest.mark.parametrize("fault", ["no skip", "a lap too many", "no wait for the turn"])
@pytest.mark.sample(2)
def test_a_fault_in_taking_turns_is_refuted_and_the_simulator_meets_it(fault):
    module = kernel_of(PLAIN, store="direct").ir
    (skip,) = (each for each in all_statements(module.programs[0].body) if isinstance(each, s.Skip))
    if fault == "a lap too many":
        module = swapped(module, skip, replace(skip, count=skip.count + skip.ring.stages))
    else:
        module = mutants(module)["drop Skip 1" if fault == "no skip" else "drop Barrier 1"]()
    assert tp.verify(module).status == "refuted"
    assert isinstance(simulated(module), SimulationFault)


@pytest.mark.parametrize(("activation", "field"), [("gelu", "ping_pong"), (None, "defer_store")])
def test_a_short_product_hides_its_epilogue_and_compiles_without_spills(activation, field):
    op = tp.Matmul(m=8192, n=4096, k=768, dtype="bf16", b_layout="nk", bias=True, activation=activation)
    plan = tp.plan(op, "h100")
    compiled = tp.lower(plan).compile()
    assert (plan.schedule[field], compiled.spill_bytes, compiled.warnings) == (1, 0, ())


def test_a_ranged_convolution_is_proved_with_deferred_stores():
    op = tp.Conv2d(
        batch=8,
        height=tp.Range(8, 64),
        width=56,
        in_channels=64,
        out_channels=128,
        kernel_size=3,
        padding=1,
        dtype="f16",
    )
    assert tp.verify(tp.plan(op, "h100", where={"defer_store": 1}), budget=6).ok


@pytest.mark.parametrize("most", [1, 40], ids=["one is deferred", "many are"])
@pytest.mark.parametrize(("early", "broken"), [(0, None), (1, "ownership"), (-1, "coverage")])
def test_each_tile_is_stored_either_a_round_late_or_at_once(most, early, broken):
    rows = size("rows", 1, most)
    k = tp.KernelBuilder("late", grid=2, block=32)
    out = k.output("out", "f32", (3, rows, size("planes", 1, 9), 32))
    with k.loop("item", 3 * rows, start=k.block_x, step=2) as item, k.loop("plane", out.shape[2]) as plane:
        earlier, is_last = maximum(item - 2, 0), item + 2 + early >= 3 * rows
        k.write(out[earlier // rows, earlier % rows, plane, k.thread], 1.0, item // 2 > 0)
        k.write(out[item // rows, item % rows, plane, 31 - k.thread], 1.0, is_last)
    report = tp.verify(k)
    assert report.obligation(broken).status == "refuted" if broken else report.ok


def test_no_step_divides_to_find_the_deferred_tile():
    op = tp.Matmul(m=6840, n=6016, k=3712, dtype="bf16", b_layout="nk")
    source = tp.lower(tp.plan(op, "h100", where={"defer_store": 1, "tile_m": 128, "tile_n": 208})).source
    before, _, steps = source.partition("// consumer")[2].partition("for (int step")
    assert "tma_store_2d(" in steps
    assert before.count("const int group_rows") == 2
    assert "group_rows" not in steps
