"""A kernel that the GPU it names cannot start is refuted."""

import contextlib

import pytest
from verified_families import simulated

import tileproof as tp
from tileproof.ir import size


@pytest.mark.parametrize(("axis", "ok"), [(0, True), (2, False)])
def test_a_grid_past_its_limit_at_some_size(axis, ok):
    n = size("n", 1, 150_000)
    k = tp.KernelBuilder("rows", grid=[n if each == axis else 1 for each in range(3)], block=1)
    i = k.block_x + k.block_z
    k.copy(k.output("out", "f32", n)[i], k.input("x", "f32", n)[i])
    report = tp.verify(k)
    assert report.ok == ok
    assert ok or report.findings[0].witness.sizes == {"n": 65_536}


def kernel(arch, block=32, shared=4, cluster=1, registers=None, fence=False):
    k = tp.KernelBuilder("large", grid=cluster, block=block, cluster=cluster, registers=registers)
    k.shared("tile", "u8", shared)
    if fence:
        k.cluster_barrier()
    return k.module(arch)


@pytest.mark.parametrize(
    ("arch", "fits", "passes", "words"),
    [
        ("sm_90", {"block": 1024}, {"block": 1056}, "1,056 threads"),
        ("sm_90", {"shared": 232_448}, {"shared": 232_449}, "232,449 bytes"),
        ("sm_86", {"shared": 101_376}, {"shared": 101_377}, "sm_86 allows 101,376"),
        ("sm_80", {"cluster": 1}, {"cluster": 2}, "2 blocks in a cluster"),
        ("sm_90", {"block": 288, "registers": 168}, {"block": 288, "registers": 176}, "67,584 registers"),
        ("sm_80", {}, {"fence": True}, "cluster, which sm_80 lacks"),
    ],
)
def test_each_limit_is_met_exactly(arch, fits, passes, words):
    assert tp.verify(kernel(arch, **fits)).ok
    assert words in tp.verify(kernel(arch, **passes)).findings[0].message
    assert simulated(kernel(arch, **passes), target=tp.get_target(arch)).kind == "launch"


def wgmma_fence(k):
    k.wgmma_fence()


def mbarrier(k):
    k.arrive(k.mbarriers("m", 1, 128))


def tensor_map(k):
    k.tensor_map(k.input("x", "f32", (8, 8)), (8, 8))


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_90", "sm_120"])
@pytest.mark.parametrize("use", [wgmma_fence, mbarrier, tensor_map, tp.KernelBuilder.proxy_fence])
def test_an_instruction_is_proved_only_where_it_assembles(arch, use):
    k = tp.KernelBuilder("lacking", 1, 128)
    use(k)
    if tp.verify(k.kernel(arch)).ok:
        k.kernel(arch).compile()
    else:
        with pytest.raises(tp.CompileError):
            k.kernel(arch).compile()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"shape": (8, 8), "align": 4}, "16-byte aligned"),
        ({"shape": (2**32 + 1, 8)}, "at most 2^32"),
        ({"shape": (2, 8), "strides": (2**38, 1)}, "below 2^40"),
    ],
)
def test_a_tensor_map_that_the_driver_would_not_encode(options, words):
    k = tp.KernelBuilder("maps", 1, 32)
    k.tensor_map(k.input("x", "f32", **options), (2, 8))
    assert words in tp.verify(k).findings[0].message


def test_a_gpu_that_is_not_known_is_given_only_what_all_have():
    assert tp.verify(kernel("sm_62", shared=48 * 1024)).ok
    assert tp.verify(kernel("sm_62", shared=100_000)).status == "unknown"
    k = tp.KernelBuilder("newer", 1, 32)
    k.write(k.output("out", "bf16", 32)[k.thread], 1.0)
    assert tp.verify(k.module("sm_62")).status == "refuted"
    with pytest.raises(tp.InputError, match="such as sm_90"):
        tp.verify(k.module("gfx942"))


def test_wgmma_is_proved_on_a_target_that_gives_up_tma(tmp_path):
    (target := tmp_path / "plain.toml").write_text('extends = "h100"\nfeatures = ["cp_async"]')
    op = tp.Matmul(m=64, n=64, k=64, dtype="bf16")
    plan = tp.check(op, target, {"instruction": "wgmma_64x64x16"}).plan
    assert "fence.proxy" in tp.lower(plan).source
    assert tp.verify(plan).ok


@pytest.mark.parametrize(("scalars", "ok"), [(31, True), (32, False)])
def test_parameters_past_the_limit_are_refuted_as_the_compiler_refuses_them(nvrtc, scalars, ok):
    k = tp.KernelBuilder("maps", grid=1, block=32)
    x = k.input("x", "f32", 32)
    for _ in range(255):
        k.tensor_map(x, (32,))
    for number in range(scalars):
        k.scalar(f"alpha{number}")
    assert tp.verify(k).ok == ok
    with contextlib.nullcontext() if ok else pytest.raises(tp.CompileError, match="parameter space"):
        k.kernel().compile()


@pytest.mark.parametrize(
    ("heads", "strides", "ok"), [(4, (32, 128), True), (1, (0, 32), True), (4, (32, 96), False)]
)
def test_an_outputs_axes_may_lie_in_any_order_but_share_no_address(heads, strides, ok):
    tokens = size("tokens", 1, 4096)
    k = tp.KernelBuilder("permuted", grid=(tokens, heads), block=32)
    k.write(k.output("out", "f32", (heads, tokens, 32), (*strides, 1))[k.block_y, k.block_x, k.thread], 1.0)
    report = tp.verify(k)
    assert report.ok if ok else "out[0, 1, 0] and out[3, 0, 0] have the same" in report.findings[0].message
