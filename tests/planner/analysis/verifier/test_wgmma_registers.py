"""Uses of the registers that a wgmma has: under guards, and by wgmmas of other shapes."""

import random
from collections import Counter

import pytest
from small_kernels import with_ones

import tileproof as tp
from tileproof.ir import get_instruction
from tileproof.planner.analysis.simulator import SimulationFault, simulate


def multiply(k, acc, ones, first, words):
    k.wgmma(get_instruction(f"wgmma_64x{2 * words}x16", "f16"), acc.part(first, words), ones, ones)


def finish(k, acc):
    k.wgmma_commit()
    k.wgmma_wait(0, acc)
    k.store(k.output("out", "f32", (256, 4))[k.thread, 0], acc.part(0, 4))


def agreed_status(k):
    try:
        simulate(k.module(), {}, sample=False, detect_races=True)
        expected = "proved"
    except SimulationFault:
        expected = "refuted"
    assert tp.verify(k).status == expected
    return expected


@pytest.mark.parametrize(
    ("second", "fenced", "status"),
    [
        ((0, 4), False, "refuted"),
        ((0, 4), True, "proved"),
        ((8, 4), False, "proved"),
        ((0, 8), False, "proved"),
    ],
)
def test_only_one_shape_shares_an_accumulator_without_a_fence(second, fenced, status):
    k, acc, ones = with_ones(256, 12)
    k.wgmma_fence(acc)
    multiply(k, acc, ones, 0, 8)
    if fenced:
        k.wgmma_fence(acc)
    multiply(k, acc, ones, *second)
    finish(k, acc)
    assert agreed_status(k) == status


def guarded_kernel(rng):
    k, acc, ones = with_ones(256, 8)
    seen = k.registers("seen", "f32", 1)
    with k.loop("t", rng.choice((2, 3, 40))) as t:
        issues = rng.choice((k.warp < 4, k.warp >= 4, t == 1, t > 0))
        with k.when(rng.choice((issues, True))):
            k.wgmma_fence(acc)
            with k.when(issues):
                multiply(k, acc, ones, 4, 4)
            k.wgmma_commit()
        with k.unrolled("i", 8) as i, k.unrolled("j", rng.randint(3, 6)) as j:
            tests = k.warp < 4, k.warp >= 4, k.thread == 200, i == j, i + j < 4, t == 0, t * 128 > k.thread
            first, second = rng.sample(tests, 2)
            with k.when(first), k.when(second):
                if rng.random() < 0.5:
                    seen[0] = acc[i]
                else:
                    acc[i] = 1.0
        k.wgmma_wait(0, acc)
    finish(k, acc)
    return k


def test_a_use_counts_only_where_its_guards_hold():
    statuses = Counter(agreed_status(guarded_kernel(random.Random(seed))) for seed in range(30))
    assert min(statuses["proved"], statuses["refuted"]) >= 5
