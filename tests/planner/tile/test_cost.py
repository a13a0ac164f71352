"""What the one cost formula must and must not give credit for."""

import pytest
from matmul_settings import MMA, RING, tile

import tileproof as tp
from tileproof.constraints.expr import integer, total, variables
from tileproof.planner.backends.cuda import tile_program
from tileproof.planner.search.plans.plan import make_plan
from tileproof.planner.tile.cost import CONSTANTS, predict
from tileproof.planner.tools.calibration.samples import random_problems


def time(setting):
    return make_plan(setting.op, tp.get_target(setting.target), "cuda", setting.schedule).predicted_us


@pytest.mark.parametrize(("setting", "sets_up"), [(MMA, False), (RING, True)], ids=["multistage", "ring"])
def test_stages_help_only_while_there_are_steps_to_fill_them(setting, sets_up):
    times = [time(setting.of(k=96).but(stages=stages)) for stages in (1, 2, 3, 4, 8)]
    assert times[0] > times[1] > times[2]
    assert times[2] < times[3] < times[4] if sets_up else times[2] == times[3] == times[4]


def test_a_lone_warp_waits_for_the_sums_of_its_last_instruction():
    op = tp.Matmul(m=16, n=8, k=65536, dtype="bf16", b_layout="nk")
    where = {"family": "mma", "split_k": 1, "tile_k": 256, "tile_m": 16}
    chain_us = op.k / 16 * tp.get_target("h100").calibration.constants["chain_ns"] / 1000
    assert tp.plan(op, "h100", where=where).predicted_us > chain_us


@pytest.mark.parametrize(("target", "tile_n", "rows"), [("h100", 64, 4), ("h100", 128, 16), ("a100", 64, 16)])
def test_narrow_tiles_come_in_low_groups_where_requests_merge(target, tile_n, rows):
    op = tp.Matmul(m=1520, n=576, k=4096, dtype="bf16")
    assert tp.plan(op, target, where={"tile_m": 128, "tile_n": tile_n}).schedule.group_m == rows


def test_spills_and_bank_conflicts_cost_time():
    large = MMA.of(m=4096, n=4096, k=4096, b_layout="nk").but(tile(64, 64), tile_k=64, stages=8)
    assert time(large.but(registers=128)) > 1.5 * time(large.but(registers=255))
    assert time(large.but(registers=255, swizzle=0)) > time(large.but(registers=255))


@pytest.mark.parametrize(
    ("name", "unused"), [("h100", {"mma_permille"}), ("l40s", {"legacy_mma_permille", "wgmma_permille"})]
)
def test_the_problems_of_a_calibration_reach_every_constant(name, unused):
    target, constants = tp.get_target(name), {item.name: integer(item.name, 1, 10**6) for item in CONSTANTS}
    programs = (tile_program(op, target) for op in random_problems(20, 2, target))
    reached = variables(*(total(predict(program.work(), target, constants).values()) for program in programs))
    assert constants.keys() - reached.keys() == unused


def test_rows_shorter_than_a_line_are_counted():
    op, target = tp.Matmul(m=512, n=512, k=512, dtype="bf16", b_layout="nk"), tp.get_target("h100")
    for tile_k, rows in ((32, 128 + 64), (64, 0)):
        plan = tp.plan(op, target, where={"tile_m": 128, "tile_n": 64, "tile_k": tile_k})
        assert int(tile_program(op, target, plan.schedule).work().short_rows) == rows
