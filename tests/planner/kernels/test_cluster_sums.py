"""Slices of K that are added inside a cluster."""

import numpy as np
import pytest
from matmul_settings import MMA, RING, tile, warps
from witnesses import simulator

import tileproof as tp


def slices(count):
    return {"split_k": count, "cluster_k": count}


RAGGED = RING.of(m=70, n=40, k=264)
NARROW = RAGGED.but(tile(16, 16, 1, 4), instruction="mma_16x8x16")
SETTINGS = {
    "a piece for each block": RAGGED.but(slices(4)),
    "whole warps to an odd number of blocks": RAGGED.but(slices(3)),
    "teams of warps, with two pieces each": NARROW.of(m=20, bias=True, activation="gelu").but(slices(6)),
    "blocks that finish nothing": NARROW.of(m=9, acc_dtype="f16").but(slices(8), tile(16, 8), warps(2)),
    "pieces cut both ways, without a ring": MMA.on("h100")
    .of(m=48, n=16, k=200, batch=2)
    .but(slices(6), tile(48, 16)),
    "swapped": RING.of(m=20, n=72, bias=True).but(
        slices(4), tile(24, 64), instruction="wgmma_64x24x16_swapped"
    ),
    "beside multicast": RING.of(n=40).but(slices(2), cluster_n=2, prefetch="all"),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_the_sum_is_right_and_takes_one_launch(name):
    setting = SETTINGS[name]
    assert setting.broken() == []
    assert simulator(setting, detect_races=name == "whole warps to an odd number of blocks") is None
    kernel = setting.kernel()
    assert [program.shared_bytes for program in kernel.ir.programs] == [kernel.plan.resources.shared_bytes]
    assert kernel.plan.resources.workspace_bytes == 0


def test_a_cluster_adds_in_the_order_of_the_second_launch():
    apart = RAGGED.of(out_dtype="f32").but(split_k=3, vector_c=4)
    inputs = apart.op.random_inputs()
    first, second = (each.kernel().simulate(**inputs) for each in (apart, apart.but(cluster_k=3)))
    assert np.array_equal(first, second)


def test_a_formula_of_two_sums_is_finished_after_the_exchange():
    formula = "out[m,n] = silu(sum(x[m,k] * g[n,k])) * sum(x[m,k] * u[n,k]) + r[m,n]"
    plan = tp.plan(
        tp.Compute(formula, {"m": 20, "n": 40, "k": 256}, "bf16"),
        "h100",
        where=slices(2) | tile(16, 16, 1, 2) | {"tile_k": 64},
    )
    report = tp.validate(plan, "simulator", verify=False, distributions=["normal"])
    assert report.ok, str(report)


def test_it_is_proved_for_every_size():
    sizes = {
        "m": tp.Range(1, 4096),
        "n": tp.Range(8, 4096, multiple_of=8),
        "k": tp.Range(96, 8192, multiple_of=8),
    }
    report = tp.verify(NARROW.of(**sizes).but(slices(3)).kernel())
    assert report.ok, str(report)


def divided(owner, blocks=3):
    """A tile of four warps' rows, each stored by the blocks that `owner` names."""
    count = tp.ir.size("count", 1, 10**6)
    k = tp.KernelBuilder("divided", grid=count * blocks, block=128, cluster=blocks)
    out, inbox, full = (
        k.output("out", "f32", (count * 4, 32)),
        k.shared("inbox", "f32", 1),
        k.mbarriers("full", 1, 1),
    )
    value = k.registers("value", "f32")
    value.fill(1.0)
    with k.when(k.thread == 0):
        k.arrive(full, expect_bytes=4)
        k.send(inbox[0], value.part(), (k.cluster_rank + 1) % blocks, full)
    k.wait(full, 0, 0)
    k.write(out[k.block_x // blocks * 4 + k.warp, k.lane], k.read(inbox[0]), owner(k.warp, k.cluster_rank))
    return k


@pytest.mark.parametrize(
    ("owner", "broken"),
    [
        (lambda warp, rank: warp % 3 == rank, set()),
        (lambda warp, rank: warp == rank, {"coverage"}),
        (lambda warp, rank: warp % 2 == rank % 2, {"ownership"}),
    ],
)
def test_each_element_of_a_divided_tile_has_one_block(owner, broken):
    report = tp.verify(divided(owner))
    assert {finding.obligation for finding in report.findings} == broken
    assert report.ok == (not broken)
