"""Small kernels and models that plan and simulate in no time."""

import tileproof as tp
from tileproof.ir import MatrixDescriptor, ceil_div, size


def _scale_and_shift(width, n):
    k = tp.KernelBuilder("scale_and_shift", grid=ceil_div(n, width), block=width)
    x, alpha = k.input("x", "f32", n), k.scalar("alpha")
    scaled, shifted = k.output("scaled", "f32", n), k.output("shifted", "f32", n)
    at = k.let("at", k.block_x * width + k.thread_x)
    with k.when(at < n):
        k.write(scaled[at], k.read(x[at]) * alpha)
        k.write(shifted[at], k.read(x[at]) + alpha)
    return k


def scale_and_shift():
    """It has a scalar argument, a size that ranges and two outputs."""
    return _scale_and_shift(32, size("n", 1, 1000)).kernel()


def first_column():
    """Its input has whatever row stride the call gives."""
    k = tp.KernelBuilder("first_column", grid=1, block=4)
    x, out = k.input("x", "f32", (4, 1), (size("pitch", 0, 100), 1)), k.output("out", "f32", 4)
    k.write(out[k.thread_x], k.read(x[k.thread_x, 0]))
    return k.kernel()


def with_ones(threads, words):
    """The start of a kernel: its builder, an accumulator of zeros, and a wgmma operand of ones."""
    k = tp.KernelBuilder("ones", grid=1, block=threads)
    tile, acc = k.shared("tile", "f16", 1024, align=1024), k.registers("acc", "f32", words)
    with k.loop("at", 1024, start=k.thread, step=threads) as at:
        k.write(tile[at], 1.0)
    k.proxy_fence()
    k.barrier()
    acc.fill(0)
    return k, acc, MatrixDescriptor(tile[0], 128, 256, 0, True)


def scale_and_shift_model(n=1000):
    return tp.Model(
        name="scale_and_shift",
        sizes={"n": tp.Range(1, n)},
        fields={"width": [32, 128, 512]},
        threads="width",
        grid="ceil_div(n, width)",
        cost="ceil_div(n, width) * (100 + width)",
        kernel=lambda schedule, n: _scale_and_shift(schedule.width, n),
    )
