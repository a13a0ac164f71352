"""Kernels of formulas are proved, and compute what the formula says."""

import re
from functools import cache

import numpy as np
import pytest
from random_formulas import any_ends, formula_plan
from written_formulas import WRITTEN, largest

import tileproof as tp
from tileproof.constraints.expr import TRUE
from tileproof.planner.tile.groups import GroupedRaster
from tileproof.planner.tools.validation.comparison import compare
from tileproof.testing import assert_infeasible, assert_refuted

GROUPED = WRITTEN["grouped"]
# These leave the solver little to search.
SMALL = {"tile_m": 64, "tile_n": 32, "split_k": 1, "cluster_m": 1, "cluster_n": 1, "stages": 2}


def assert_computes(kernel, op, inputs):
    result = kernel.simulate(**inputs, detect_races=True)
    check = compare(op, inputs, result, tensor=op.tensors[op.contraction.out.name]).check()
    assert check.outcome == "passed", check.detail
    return result


def assert_right(plan, seed=0):
    kernel, op = tp.lower(plan), largest(plan.op)
    assert_computes(kernel, op, op.random_inputs(seed))
    report = tp.verify(kernel)
    assert report.ok, report


@cache
def planned(name):
    return tp.plan(WRITTEN[name], "h100", where=SMALL)


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.sample(24)
def test_seeded_formulas(seed):
    assert_right(formula_plan(seed, 16, usual=SMALL), seed)


@pytest.mark.parametrize("name", WRITTEN)
def test_what_users_write(name):
    assert_right(planned(name))


def test_names_that_mean_something_in_cuda_compile(nvrtc):
    assert tp.lower(planned("names_of_the_kernels_own")).compile().registers > 0


def test_a_launcher_has_a_name_each_for_a_tensor_and_an_axis_that_share_one():
    header = tp.emit(planned("grouped_queries"), "scores").header
    names = re.findall(r"(\w+)[,)]", header.partition("cudaError_t scores(")[2])
    assert len(names) == len(set(names)) == 8


def test_a_table_for_a_range_of_batches_serves_a_batch_of_one():
    op = tp.Conv2d(tp.Range(1, 8), 6, 6, 32, 16, 3, padding=1, dtype="f16")
    table = tp.Dispatch.from_json(tp.dispatch(op, "a100", solves=2).to_json())
    assert table.proof.status == "proved"
    assert_computes(tp.lower(table), one := op.at({"batch": 1}), one.random_inputs())


def test_fp8_is_multiplied_in_f16_where_the_gpu_has_no_fp8():
    plan = tp.plan(WRITTEN["block_scales"], "a100", where=SMALL)
    assert plan.schedule.instruction == "mma_16x8x16" and "mma_16x8x16" in tp.report(plan).html
    assert_right(plan)


def test_a_formula_that_is_a_matmul_gets_a_matmuls_kernel():
    matmul = tp.plan(tp.Matmul(512, 256, 384, "bf16", b_layout="nk", bias=True, activation="relu"), "h100")
    sizes = {"b": 4, "t": 128, "o": 256, "h": 6, "d": 64}
    op = tp.Compute("out[b,t,o] = relu(sum(a[b,t,h,d] * b[o,h,d]) + bias[o])", sizes, "bf16")
    plan = tp.plan(op, "h100")
    assert (plan.schedule, plan.resources) == (matmul.schedule, matmul.resources)
    assert plan.predicted_us == matmul.predicted_us


def test_rows_are_as_aligned_as_their_stride_where_each_matrix_has_one():
    op = tp.Matmul(batch=2, m=1, n=16, k=32, lda=33, dtype="f16")
    assert_infeasible(op, "a100", {"vector_a": 2}, because="vector_alignment_a")


def test_sizes_may_differ_only_in_case():
    op = tp.einsum("mk,Mk->mM", {"m": tp.Range(1, 4), "M": tp.Range(1, 9), "k": 32}, "f16")
    assert tp.check(op, "a100", SMALL | {"m": 2, "M": 7}).plan.op == op.at({"m": 2, "M": 7})


def test_a_schedule_for_a_range_of_batches_is_one_for_a_batch_of_one():
    op = tp.Conv2d(tp.Range(1, 4), 4, 4, 32, 16, 3, padding=1, dtype="f16")
    schedule = {**tp.plan(op, "a100", where={"box.b": 2}).schedule, "batch": 1}
    assert_right(tp.check(op, "a100", schedule).plan)


@pytest.mark.parametrize("ends", [(0, 0, 33, 33, 70), (0, 0, 0, 0, 0), (1, 2, 3, 4, 50)], ids=str)
def test_groups_may_be_empty_and_rows_after_the_last_are_zero(ends):
    inputs = GROUPED.random_inputs() | {"ends": np.array(ends, np.int32)}
    result = assert_computes(tp.lower(planned("grouped")), GROUPED, inputs)
    assert not result[ends[-1] :].any() and result[: ends[-1]].any(axis=1).all()


@pytest.mark.parametrize("seed", range(3))
def test_ends_may_hold_anything(seed):
    inputs = GROUPED.random_inputs() | {"ends": any_ends(GROUPED, seed)}
    assert_computes(tp.lower(planned("grouped")), GROUPED, inputs)


def test_more_groups_than_one_scan_takes_with_tiles_that_leave_a_warpgroup_idle():
    op = tp.GroupedMatmul(groups=130, m=600, n=16, k=64, dtype="bf16")
    where = {
        "instruction": "wgmma_64x16x16",
        "tile_m": 128,
        "warp_tile_m": 64,
        "cluster_m": 1,
        "cluster_n": 1,
    }
    rows = np.zeros(130, np.int32)
    rows[[0, 31, 32, 70, 127, 128, 129]] = 64, 65, 129, 1, 128, 30, 100
    inputs = op.random_inputs() | {"ends": rows.cumsum(dtype=np.int32)}
    assert_computes(tp.lower(tp.plan(op, "h100", where=where)), op, inputs)


def test_a_grouped_kernel_that_stores_rows_of_other_groups_is_refuted(monkeypatch):
    plan = planned("grouped")
    monkeypatch.setattr(GroupedRaster, "ownership", lambda *_: lambda row: TRUE)
    assert_refuted(tp.verify(tp.lower(plan)), because="races")
