"""Each rule of the CUDA matmul is needed: a kernel that breaks it alone is rejected by something else."""

from dataclasses import replace

import pytest
from matmul_settings import FMA, MMA, RING, TRADING, WGMMA, bound, loads, thread_tiles, tile, warps
from witnesses import (
    Witness,
    assert_complete,
    assert_implications,
    assert_witnessed,
    banks,
    changed,
    compiler,
    compiler_for,
    driver,
    simulator,
    spills,
    verifier,
)

import tileproof as tp

TURING = changed("a100", arch="sm_75", features=())
NO_TRADES = changed("h100", features=("cp_async", "tma"))
WRONG = "wrong result|unwritten"
FP8 = MMA.of(dtype="e4m3").on("l40s").but(loads("async", 16), instruction="mma_16x8x32")
TF32_RING = (
    RING.of(dtype="tf32", out_dtype="f32", b_layout="nk")
    .but(loads("tma", 4), vector_c=4)
    .but(instruction="wgmma_64x32x8")
)
MX = tp.ScaledMatmul(m=64, n=64, k=256, dtype="mxfp8")
SCALED, SCALED_RING = (
    replace(plain, op=MX).but(
        vector_a=16, vector_b=16, vector_scales=1, convert_a="shared", convert_b="shared"
    )
    for plain in (MMA, RING)
)
WIDEST = RING.of(n=256).but(tile(64, 256), instruction="wgmma_64x256x16")


def resources():
    yield Witness("shared_memory", MMA.but(stages=41), simulator, "167,936 bytes of shared memory")
    crowded = MMA.but(tile(16, 8, 3, 11), warps(33), registers=48)
    yield Witness("block_threads", crowded, simulator, "1,056 threads")
    yield Witness("thread_registers", MMA.but(registers=256), simulator, "registers of a thread.*256")
    nine_warps = WIDEST.but(tile(64, 256, 2), warps(9), registers=176)
    yield Witness("register_file", nine_warps, simulator, "67,584 registers in a block")
    yield Witness("instruction_registers", WIDEST.but(registers=153), compiler, "target of 154 or higher")
    several = WIDEST.of(m=256, acc_dtype="f16", k=512).but(
        tile(192, 168), instruction="wgmma_64x168x16", registers=68
    )
    yield Witness("instruction_registers", several, compiler, "Register allocation failed")
    yield Witness("has_setmaxnreg", TRADING.on(NO_TRADES), simulator, "uses setmaxnreg")
    yield Witness("role_register_steps", TRADING.but(producer_registers=36), compiler, "steps of 8")
    yield Witness("role_register_pool", TRADING.but(consumer_registers=224), simulator, "deadlock")
    yield Witness("role_register_traders", WGMMA.but(producer_registers=40, consumer_registers=168))
    yield Witness("no_spills", MMA.but(tile(64, 64), registers=128), spills)


def tiling():
    none = FP8.on("a100").but(instruction="none")
    yield Witness("instruction_exists", none, compiler_for("sm_80"), "sm_89 or higher", stand_in=FP8)
    yield Witness("warp_tile_m_divides", MMA.but(tile_m=48), simulator, WRONG)
    yield Witness("warp_tile_n_divides", MMA.but(tile_n=48), simulator, WRONG)
    yield Witness("instruction_m_divides", MMA.but(tile(24, 32)), simulator, WRONG)
    yield Witness(
        "instruction_n_divides", MMA.of(b_layout="nk").but(tile(32, 12), vector_c=2), simulator, WRONG
    )
    yield Witness("instruction_k_divides", MMA.but(tile_k=24), simulator, "out_of_bounds|wrong result")
    yield Witness("warp_tiles_cover", MMA.but(tile(32, 32, 2)), simulator, WRONG)
    yield Witness("whole_warpgroups", WGMMA.but(warps(6)), simulator, "divergence")
    yield Witness("split_k_steps", MMA.but(split_k=5), simulator, WRONG)


def operand(x):
    other_order = {"a": {"a_layout": "km"}, "b": {"b_layout": "kn"}}[x]
    k_major = MMA.of(b_layout="nk")

    def tall(rows):
        return tile(16 * rows, 16) if x == "a" else tile(16, 16 * rows)

    yield Witness(f"access_width_{x}", MMA.but({f"vector_{x}": 1}), compiler, "bytes, not 2")
    yield Witness(f"vector_alignment_{x}", MMA.of(**{f"ld{x}": 132}), simulator, "misaligned")
    yield Witness(f"operand_order_{x}", TF32_RING.of(**other_order), simulator, "only K-major")
    uneven = FMA.of(b_layout="nk").but(loads("async", 1), {f"vector_{x}": 4}, tile_k=6, swizzle=0)
    yield Witness(f"shared_rows_{x}", uneven, simulator, "misaligned")
    yield Witness(f"repack_reads_{x}", MMA.but({f"repack_{x}": 1}))
    yield Witness(f"useful_repack_{x}", MMA.but({f"repack_{x}": 1, f"load_{x}": "sync"}))
    many = MMA.of(m=1, n=1, k=1, batch=2**30).but(loads("sync", 1), vector_c=1, index_bits=64)
    wide = many.of(k=512).but({f"repack_{x}": 1})
    yield Witness(f"grid_repack_{x}", wide.of(b_layout="nk"), driver, f"repack_{x}.*blocks along x")
    by_tma = k_major.on("h100").but(warps(2), loads("tma", 8), producer_warps=1)
    yield Witness(f"tma_box_{x}", by_tma.but(tall(17)), simulator, "side outside 1 to 256")
    shared = by_tma.but(tall(1), {"cluster_n" if x == "a" else "cluster_m": 3})
    yield Witness(f"multicast_share_{x}", shared, simulator, "misaligned|deadlock")
    # A's rows are plain while B's, at 16 bytes, need no swizzle; or B alone is read a byte at a time.
    conflicting = {"a": MMA.but(tile(32, 8), swizzle=0), "b": FP8}[x]
    yield Witness(f"no_bank_conflicts_{x}", conflicting, banks, f"^{x}_tiles$")


def memory():
    no_tma = MMA.but(warps(2), loads("tma", 8), producer_warps=1)
    yield Witness("has_tma", no_tma, compiler, "sm_90 or higher")
    yield Witness("has_cp_async", FMA.on(TURING), compiler, "cp.async.*sm_80 or higher")
    unaligned = RING.of(lda=132).but(load_a="async", vector_a=4)
    yield Witness("producer_issues_tma", unaligned, simulator, "tensor map of a")
    longest = RING.of(m=2**31 - 1, n=24, k=32, b_layout="nk").but(tile(64, 24), instruction="wgmma_64x24x16")
    yield Witness(
        "tma_coordinates",
        longest.of(m=2**31 - 8, a_layout="km").but(cluster_m=3, index_bits=64),
        verifier,
        "passes 32 bits",
    )
    yield Witness("padding_unswizzled", RING.but(padding=32), simulator, "deadlock|misaligned")
    yield Witness("output_type", MMA.of(out_dtype="e4m3"), compiler, "sm_89 or higher")
    yield Witness("access_width_c", RING.but(store="tma", vector_c=4), simulator, "tensor map of out")
    yield Witness("vector_alignment_c", MMA.of(n=63).but(loads("sync", 1)), simulator, "misaligned")
    two_wide = FMA.but(thread_tiles(4, 1, 16, 2), vector_b=2, swizzle=0)
    yield Witness("staging_rows", two_wide.but(store="staged"), simulator, "misaligned")
    swapped = RING.of(m=24, n=64).but(tile(24, 64), instruction="wgmma_64x24x16_swapped", store="staged")
    yield Witness("swapped_staging", swapped, simulator, WRONG)
    yield Witness("prefetch_by_tma", WGMMA.but(prefetch="first"))
    yield Witness("partials_direct", MMA.but(split_k=2, store="staged"), simulator, WRONG)
    reused = RING.of(m=1024, n=32, k=32).but(store="staged", reuse_shared=1, grid_order="persistent")
    one_sm = changed("h100", sm_count=1)
    yield Witness("shared_lifetimes", reused.on(one_sm), simulator, "race|wrong result")


def binding():
    many = MMA.of(m=2**20, n=2**18, k=16).but(tile(16, 8), index_bits=64)
    yield Witness("grid_x", many, driver, "blocks along x")
    sliced = MMA.of(m=2**20, n=2**18, k=64).but(split_k=2, vector_c=1, index_bits=64)
    yield Witness("grid_sum_slices", sliced, driver, "sum_slices.*blocks along x")
    tall = MMA.of(m=2**21, k=16)
    yield Witness("grid_y", tall.but(grid_order="n,m,batch"), driver, "65,536 blocks along y")
    yield Witness("grid_z", tall.but(grid_order="n,batch,m"), driver, "65,536 blocks along z")
    yield Witness("index_width", MMA.of(m=3, lda=2**30), simulator, "wraps")
    yield Witness("block_warps", MMA.but(tile(32, 32, 2), warps=2), simulator, WRONG)
    yield Witness("whole_warps", MMA.but(threads_x=24), simulator, "divergence")
    partial = FMA.but(thread_tiles(4, 4, 7, 8))
    yield Witness(
        "no_idle_lanes", partial, unjudged="the kernel is right; only a timing shows the idle lanes"
    )
    yield Witness("instruction_binds", MMA.but(bound("compute", "guard", "auto")))
    yield Witness("cluster_size", RING.but(cluster_m=4, cluster_n=4), simulator, "16 blocks in a cluster")
    yield Witness("cluster_multicasts", WGMMA.but(cluster_m=2))
    yield Witness(
        "cluster_grid", RING.of(m=256).but(cluster_m=2, grid_order="n,m,batch"), simulator, "out_of_bounds"
    )
    turns = {"ping_pong": 1, "grid_order": "persistent"}
    yield Witness("ping_pong_warpgroups", RING.but(turns))
    yield Witness("ping_pong_ring", RING.but(warps(9), ping_pong=1))
    yield Witness("ping_pong_unconverted", SCALED_RING.but(turns, warps(9)), simulator, "deadlock")
    yield Witness("useful_ping_pong", RING.but(turns, warps(9)))
    summing = RING.but(split_k=2, cluster_k=2)
    yield Witness(
        "cluster_size",
        summing.of(k=256).but(cluster_m=2, cluster_n=2, split_k=4, cluster_k=4),
        simulator,
        "16 blocks in a cluster",
    )
    yield Witness("cluster_k_slices", summing.but(split_k=4))
    yield Witness("cluster_k_grid", summing.but(grid_order="n,m,batch"), simulator, WRONG)
    yield Witness("cluster_k_steps", summing.of(k=160).but(cluster_m=2), simulator, "deadlock|exited")
    yield Witness("partials_direct", summing.but(store="staged"), simulator, WRONG)
    deferred = RING.but(defer_store=1, grid_order="persistent", store="tma")
    yield Witness("deferred_has_next_tile", deferred.but(grid_order="flat"))
    yield Witness("deferred_by_tma", deferred.but(store="staged"))
    yield Witness("useful_defer_store", deferred)
    short = deferred.of(m=256, n=128, k=32).but(tile(64, 128), registers=255).on(changed("h100", sm_count=1))
    yield Witness("deferred_steps", short, simulator, "unwritten")
    yield Witness("thread_tiles_cover", FMA.but(tile(18, 32, 2)), simulator, WRONG)
    yield Witness("warp_tile_follows_binding", FMA.but(tile(32, 16, 1, 2)))
    yield Witness("store_from_registers", FMA.but(bound("store", "m", "n")))
    with_producers = FMA.on("h100").but(loads("tma", 4), producer_warps=1)
    yield Witness("fma_plain_pipeline", with_producers, simulator, WRONG)
    # The threads write equal values, which the simulator lets pass, so the verifier is the judge.
    staged = FMA.but(store="staged")
    for stage, loop in (("load_a", "k"), ("load_b", "n"), ("store", "n")):
        yield Witness(f"{stage}_binding", staged.but(bound(stage, loop, "unbound")), verifier, "write")
    one_row = staged.but(tile(4, 32), bound("compute", "n", "unbound"))
    yield Witness("compute_binding", one_row, verifier, "write")


def scales():
    cut_blocks = "a kernel that steps by scale blocks fails; this generator finds each K tile's own scale"
    yield Witness("split_k_scale_blocks", SCALED.of(k=96).but(split_k=2, tile_k=16), unjudged=cut_blocks)
    yield Witness("tile_k_scale_blocks", SCALED.but(tile_k=48), simulator, "out_of_bounds")
    yield Witness(
        "vector_alignment_scales", SCALED.of(k=96).but(tile_k=64, vector_scales=2), simulator, "misaligned"
    )
    yield Witness("shared_rows_scales", SCALED.but(tile_k=96, vector_scales=2), simulator, "misaligned")
    for x in "ab":
        yield Witness(f"register_conversion_{x}", SCALED_RING.but({f"convert_{x}": "registers"}))
    yield Witness("no_spills", SCALED.but(tile(64, 64), registers=128), spills)
    narrow = SCALED.of(dtype="mxfp4", k=192, scale_block=96).but(vector_a=32, tile_k=48)
    yield Witness("shared_rows_a", narrow, simulator, "misaligned|wrong result")


WITNESSES = [*resources(), *tiling(), *operand("a"), *operand("b"), *memory(), *binding(), *scales()]
SIZES = dict.fromkeys("mnk", tp.Range(1, 65536))
FAMILIES = [RING.of(**SIZES), FMA.on("h100").of(**SIZES), FP8.of(**SIZES, a_layout="km")]
FAMILIES.append(SCALED_RING.of(**SIZES | {"k": tp.Range(32, 65536, multiple_of=32)}))


@pytest.mark.parametrize("witness", WITNESSES, ids=str)
def test_a_schedule_breaks_the_rule_alone_and_is_rejected(witness):
    assert_witnessed(witness)


@pytest.mark.parametrize(
    "setting", [MMA, WGMMA, RING, TRADING, FMA, FP8, TF32_RING, WIDEST, SCALED, SCALED_RING]
)
def test_the_judges_accept_the_schedules_that_the_witnesses_start_from(setting):
    assert setting.broken() == []
    assert [judge(setting) for judge in (simulator, compiler, spills)] == [None] * 3


def test_every_rule_has_a_witness_or_is_implied():
    assert_complete([setting.model for setting in FAMILIES], WITNESSES)


@pytest.mark.parametrize("setting", FAMILIES, ids=lambda setting: setting.op.dtype)
def test_implied_rules_follow_from_those_they_name(setting):
    assert_implications(setting.model)
