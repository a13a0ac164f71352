"""A wait or a fence pins the arrays that it orders, whether or not it names them."""

import pytest
from small_kernels import with_ones

from tileproof.ir import get_instruction, size
from tileproof.planner.runtime.compiler import has_compiler, run_nvrtc

WGMMA = get_instruction("wgmma_64x8x16", "f16")


@pytest.mark.skipif(not has_compiler(), reason="needs NVRTC")
def test_the_compiler_does_not_hoist_a_read_above_a_wait_that_names_nothing():
    k, acc, ones = with_ones(128, 4)
    k.wgmma_fence(acc)
    k.wgmma(WGMMA, acc.part(), ones, ones)
    k.wgmma_commit()
    out = k.output("out", "f32", (128, 64), partial=True)
    with k.loop("t", k.scalar(size("n", 1, 64))) as t:
        k.wgmma_wait(0)
        k.write(out[k.thread, t], acc[0] * 3.0)
    ptx = run_nvrtc(k.kernel().source, ["--gpu-architecture=compute_90a", "-std=c++17"], "PTX")[0].decode()
    assert ptx.index("wgmma.wait_group") < ptx.index("mul.f32")


def test_only_the_arrays_that_a_statement_orders_are_pinned():
    k, acc, ones = with_ones(128, 4)
    other, out = k.registers("other", "f32", 4), k.output("out", "f32", (128, 8))
    other.fill(0)
    k.wgmma_fence(acc)
    for array in (acc, other):
        k.wgmma(WGMMA, array.part(), ones, ones)
        k.wgmma_commit()
    for pending, array in ((1, acc), (0, other)):
        k.wgmma_wait(pending)
        k.store(out[k.thread, 4 * pending], array.part())
    lines = (line.strip() for line in k.kernel().source.partition("__global__")[2].splitlines())
    assert " ".join(line for line in lines if line.startswith(("pin", "wgmma_fence", "wgmma_wait"))) == (
        "pin(acc); pin(other); wgmma_fence(); wgmma_wait<1>(); pin(acc); wgmma_wait<0>(); pin(other);"
    )


def test_deep_loops_do_not_multiply_the_work():
    k, acc, ones = with_ones(128, 4)

    def nest(depth):
        with k.loop(f"i{depth}", 2):
            k.wgmma_fence()
            k.wgmma(WGMMA, acc.part(), ones, ones)
            k.wgmma_commit()
            k.wgmma_wait(0)
            acc[0] = acc[0] * 2.0
            if depth:
                nest(depth - 1)

    nest(30)
    k.store(k.output("out", "f32", (128, 4))[k.thread, 0], acc.part())
    assert k.kernel().source.count("pin(acc);") == 2 * 31
