"""Ping-pong and deferred stores, which hide an epilogue under the next tile: results, proofs and choices."""

from dataclasses import replace

import pytest
from matmul_cases import few_sms
from mutations import mutants, swapped
from verified_families import simulated

import tileproof as tp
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
