import itertools
from dataclasses import dataclass

import numpy as np
import pytest

import tileproof as tp
from tileproof.planner.backends.triton.compiler import StandIn

pytest.importorskip("triton")

import triton
import triton.language as tl
import triton_oracle as oracle
import triton_peers as peers

MATMUL = tp.Matmul(m=4096, n=4096, k=4096, dtype="f16")


@dataclass
class Tensor:
    """What the pruner asks of a torch tensor."""

    dtype: str
    shape: tuple
    address: int = 0

    def data_ptr(self):
        return self.address

    def stride(self):
        return tuple(int(np.prod(self.shape[axis + 1 :])) for axis in range(len(self.shape)))


def matmul_arguments(dtype="torch.float16", **changes):
    return {name: Tensor(dtype, (4096, 4096)) for name in "abc"} | {"M": 4096, "N": 4096, "K": 4096} | changes


def small_and_large(names=("BLOCK_M", "BLOCK_N", "BLOCK_K"), **options):
    return [
        triton.Config(dict(zip(names, sizes, strict=False)), num_warps=8, num_stages=3, **options)
        for sizes in ((32, 32, 32), (256, 256, 256))
    ]


def test_inside_autotune_it_drops_exactly_what_the_compiler_finds_too_large():
    grid = list(itertools.product((64, 256), (128,), (64, 128), (2, 3, 4)))
    configs = [
        triton.Config({"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k}, 8, stages) for m, n, k, stages in grid
    ]
    pruner, target = tp.triton_pruner(target="l40s"), tp.get_target("l40s")
    schedules = [
        {"tile_m": m, "tile_n": n, "tile_k": k, "warps": 8, "stages": stages} for m, n, k, stages in grid
    ]
    figures = [
        oracle.shared_bytes(oracle.request_for("tutorial", MATMUL, target, each)) for each in schedules
    ]
    fitting = [
        config
        for config, size in zip(configs, figures, strict=True)
        if size <= target.limits.shared_per_block
    ]
    assert 0 < len(fitting) < len(configs)
    for prune_by in (pruner, {"early_config_prune": pruner}):
        tuned = triton.autotune(configs, key=[], prune_configs_by=prune_by)(peers.pointer_matmul)
        tuned.nargs = matmul_arguments()
        assert tuned.prune_configs({"WRAP": True}) == fitting
        assert len(pruner.dropped) == len(configs) - len(fitting)


@pytest.mark.parametrize(
    "pattern", ["BLOCK_{}", "BLOCK_SIZE_{}", "B{}", "TILE_{}", "block{}", "{}_BLOCK", "blk_{}"]
)
def test_usual_names_are_understood(pattern):
    small, large = small_and_large([pattern.format(axis) for axis in "MNK"])
    assert tp.triton_pruner(target="h100")([small, large], matmul_arguments()) == [small]


def test_other_names_can_be_given_and_a_size_can_come_from_the_launch():
    small, large = small_and_large(("ROWS", "BLOCK_N"))
    assert tp.triton_pruner(target="h100")([small, large], matmul_arguments(), BLOCK_K=256) == [small, large]
    assert tp.triton_pruner(target="h100", names={"tile_m": "ROWS"})(
        [small, large], matmul_arguments(), BLOCK_K=256
    ) == [small]


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        matmul_arguments(b=Tensor("torch.int8", (4096, 4096))),
        matmul_arguments(b=Tensor("torch.int32", (512, 4096))),
        matmul_arguments(a=Tensor("torch.float16", (4096, 4097))),
        matmul_arguments(a=Tensor("torch.float16", (4096, 4096), address=2)),
        matmul_arguments(a=Tensor("torch.float16", (0, 4096)), K=0),
        matmul_arguments("torch.float64"),
    ],
)
def test_what_may_be_another_kind_of_kernel_is_left_alone(arguments):
    configs = small_and_large()
    assert tp.triton_pruner(target="l40s")(configs, arguments) == configs


def test_the_type_and_the_layout_count():
    small = small_and_large()[0]
    config = triton.Config({"BLOCK_M": 128, "BLOCK_N": 256, "BLOCK_K": 128}, num_warps=8, num_stages=5)
    pruner, fp8 = tp.triton_pruner(target="h100"), matmul_arguments("torch.float8_e4m3fn")
    assert pruner([small, config], fp8) == [small, config]
    assert pruner([small, config], fp8 | {"stride_ak": 1, "stride_bk": 1}) == [small]


def test_a_forward_attention_is_pruned_and_a_backward_one_is_not():
    small, large = small_and_large(("BLOCK_M", "BLOCK_N"))
    forward = {name: Tensor("torch.bfloat16", (2, 8, 4096, 128)) for name in ("q", "k", "v", "out")}
    pruner = tp.triton_pruner(target="a100")
    assert pruner([small, large], forward) == [small]
    assert pruner([small, large], forward | {"dq": forward["q"]}) == [small, large]
    assert pruner([small, large], forward | {"pages": Tensor("torch.int32", (2, 256))}) == [small, large]


def test_it_never_drops_everything_nor_a_cluster():
    large = small_and_large()[1]
    assert tp.triton_pruner(MATMUL, "l40s")([large], {}) == [large]
    assert len(tp.triton_pruner(MATMUL, "h100")(small_and_large(num_ctas=4), {})) == 2


def test_under_a_version_without_rules_the_compiler_decides(monkeypatch):
    monkeypatch.setattr(triton, "__version__", "4.2.0")
    configs = [
        triton.Config({"BLOCK_M": 32, "BLOCK_N": 64, "BLOCK_K": 128}, num_warps=8, num_stages=stages)
        for stages in (2, 6)
    ]
    pruner = tp.triton_pruner(target="l40s")
    tuned = triton.autotune(configs, key=[], prune_configs_by=pruner)(peers.pointer_matmul)
    keywords = {"ACC": triton.language.float32, "WRAP": True, "grid": (1,), "warmup": False}
    # Rows that 16 does not divide are not pipelined, which only compiling this kernel shows.
    for size, kept in ((4096, configs[:1]), (4097, configs)):
        values = ("f16", "f16", "f16", 4096, size, size, size, 1, size, 1, size)
        tuned.nargs = dict(zip(peers.pointer_matmul.arg_names, values, strict=False))
        assert tuned.prune_configs(keywords) == kept
    assert tp.triton_pruner(MATMUL, "l40s")(configs, {}) == configs[:1]


@triton.jit
def row_products(a, b, c, K, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr):
    """Has a matmul's arguments, and no buffers."""
    depth = tl.arange(0, BLOCK_K)
    tl.store(c + depth, tl.load(a + depth) * tl.load(b + depth))


def test_a_kernel_that_only_looks_like_a_matmul_keeps_its_configs():
    configs, pruner = small_and_large(), tp.triton_pruner(target="l40s")
    arguments = {name: StandIn.of("float16", (4096, 4096)) for name in "abc"} | {"K": 4096}
    assert pruner(configs, arguments) == configs[:1]
    tuned = triton.autotune(configs, key=[], prune_configs_by=pruner)(row_products)
    tuned.nargs = arguments
    assert tuned.prune_configs({}) == configs


@triton.jit
def two_stages(a, b, c, K, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr):
    """Its loop overrides the launch's stages."""
    rows, columns, depth = tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k in tl.range(0, K, BLOCK_K, num_stages=2):
        left, right = tl.load(a + rows * K + k + depth), tl.load(b + (k + depth[:, None]) * 4096 + columns)
        total = tl.dot(left, right, total)
    tl.store(c + rows * 4096 + columns, total.to(tl.float16))


def test_a_loop_that_sets_its_own_stages_keeps_the_configs_that_fit():
    configs = [
        triton.Config({"BLOCK_M": 16, "BLOCK_N": n, "BLOCK_K": k}, num_warps=8, num_stages=stages)
        for n, k, stages in ((32, 32, 2), (128, 512, 2), (128, 128, 6))
    ]
    arguments = {name: StandIn.of("float16", (4096, 4096)) for name in "abc"} | {"K": 4096}
    assert tp.check_triton_kernel(two_stages, "l40s", **arguments, **configs[2].all_kwargs())
    tuned = triton.autotune(configs, key=[], prune_configs_by=tp.triton_pruner(target="l40s"))(two_stages)
    tuned.nargs = arguments
    assert configs[2] in tuned.prune_configs({})


def test_configs_follow_the_shortlist():
    plans = tp.shortlist(MATMUL, "l40s", top=3, lowering="triton")
    configs = tp.triton_configs(plans, names={"tile_m": "BM", "tile_k": "BK"})
    assert [(config.kwargs, config.num_warps, config.num_stages) for config in configs] == [
        ({"BM": each.tile_m, "BK": each.tile_k}, each.warps, each.stages)
        for each in (plan.schedule for plan in plans)
    ]
    assert tp.triton_configs(plans[0])[0].kwargs.keys() == {"BLOCK_M", "BLOCK_N", "BLOCK_K", "GROUP_M"}


def test_bad_input_is_named():
    with pytest.raises(tp.InputError, match="target="):
        tp.triton_pruner("h100")
    with pytest.raises(tp.InputError, match="did you mean 'tile_"):
        tp.triton_pruner(names={"tilem": "X"})
    with pytest.raises(tp.InputError, match='lowering="triton"'):
        tp.triton_configs(MATMUL)
