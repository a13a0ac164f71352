"""Printed source, judged by NVRTC."""

import re
from typing import get_args

import pytest

import tileproof as tp
from tileproof import ir
from tileproof.planner.ir import statements, values
from tileproof.planner.ir.program import all_statements
from tileproof.targets import instructions

pytestmark = pytest.mark.usefixtures("nvrtc")


def assert_clean(kernel):
    compiled = kernel.compile()
    assert (compiled.spill_bytes, compiled.warnings) == (0, ())
    assert "#include" not in kernel.source
    for helper in re.findall(r"^__device__ __forceinline__ [\w ]+ (\w+)\(", kernel.source, re.MULTILINE):
        assert len(re.findall(rf"\b{helper}[(<]", kernel.source)) > 1, f"{helper} is never called"
    return compiled


def every_construct():
    """Not a sound kernel, but one with each statement and value in it."""
    k = ir.KernelBuilder("all", grid=2, block=256, cluster=2, registers=168, dependent_launch=True)
    source, out = k.input("source", "bf16", (ir.size("m", 1, 999), 64)), k.output("out", "bf16", (64, 64))
    tiles = k.shared("tiles", "bf16", (2, 64, 64), align=1024)
    ring, signal = k.ring("ring", [tiles], consumer_warps=4, cluster_wide=True), k.mbarriers("signal", 2, 1)
    k.comment("two lines\nthat end in a backslash \\")
    with k.role("producer", 4, 4, 40), k.when(k.thread_x == 128):
        with k.loop("step", 5), k.produce(ring, 8192) as slot:
            k.tma_load(tiles[slot, 0, 0], k.tensor_map(source, (64, 64), 128), (0, 0), ring, multicast=3)
        k.tma_load(tiles[0, 0, 0], k.tensor_map(source, (8, 8)), (0, 0), signal, 1)
        for expect, rank in ((0, None), (128, None), (0, 1), (128, 1)):
            k.arrive(signal, 1, expect, rank)
    with k.role("consumer", 0, 4, 232):
        acc, a, small = (
            k.registers("acc", "f32", 32),
            k.registers("a", "bf16", 8),
            k.registers("small", "u8", 4),
        )
        operand = ir.MatrixDescriptor(tiles[k.acquire(ring), 0, 0], 16, 1024, 128)
        k.load_matrix(a.part(), tiles[0, k.lane, 0], transpose=True)
        k.wgmma_fence(acc, a)
        wgmma = ir.get_instruction("wgmma_64x64x16", "bf16")
        k.wgmma(wgmma, acc.part(), operand, operand, False)
        k.wgmma(wgmma, acc.part(), a.part(), operand)
        k.wgmma_commit()
        k.wgmma_wait(0, acc, a)
        k.release(ring)
        k.skip(ring, k.block_x)
        k.wait(signal, 1, 0)
        k.mma(ir.get_instruction("mma_16x8x16", "bf16"), acc.part(0, 4), a.part(), a.part(0, 4))
        k.async_copy(tiles[1, k.lane, 0], source[k.let("row", k.thread_x // 3), 0], 16, k.lane % 17)
        k.async_commit()
        k.async_wait()
        for count in (2, 4, 8):
            k.send(tiles[1, k.lane, 0], a.part(0, count), 1, signal, 1)
        k.load(small.part(1, 1), k.input("bytes", "u8", 128)[k.thread_x], k.lane < 5)
        x = acc[0]
        for function, arity in {"fma": 3, "max": 2, "min": 2, "abs": 1, "exp2": 1, "rcp": 1}.items():
            x = ir.apply(function, *[x] * arity)
        x = ir.choose(k.lane < 3, ir.shuffle(x, 1), float("-inf")) * small.view("e2m1")[2].to("f32") - -1.5
        a.view("u32")[0] = ir.pack("e4m3", x, acc[1], acc[2], acc[3])
        k.store_matrix(tiles[0, k.lane, 0], a.part())
        k.write(out[0, k.lane], x, k.lane > 0)
        k.atomic("add", out[1, k.lane], k.scalar("alpha") * k.lane, x > 0)
        k.proxy_fence()
        k.warp_barrier()
        k.barrier(1, 128, wait=False)
        k.barrier(2, 128)
        k.tma_prefetch(box := k.tensor_map(out, (64, 64)), (0, 0))
        k.tma_store(box, (0, 0), tiles[0, 0, 0])
        k.tma_store_commit()
        k.tma_store_wait()
    k.cluster_barrier()
    return k.kernel()


def test_every_statement_and_value_compiles():
    kernel = every_construct()
    body = list(all_statements(kernel.ir.programs[0].body))
    assert set(map(type, body)) == set(get_args(statements.AnyStatement))
    assigned = [item.value for item in body if isinstance(item, statements.Assign)]
    assert {type(part) for value in assigned for part in values.all_parts(value)} == set(
        get_args(values.AnyValue)
    )
    assert assert_clean(kernel).registers == 168
    assert "shrink_registers<40>" in kernel.source and "grow_registers<232>" in kernel.source


@pytest.mark.parametrize("target", ["a100", "h100"])
def test_each_matrix_instruction_has_a_form_that_assembles(target):
    k = ir.KernelBuilder("products", grid=1, block=128)
    out, tile = k.output("out", "u32", 128), k.shared("tile", "u8", 8192, align=1024)
    types = [(dtype, "f32") for dtype in ("f16", "bf16", "tf32", "e4m3", "e5m2")] + [
        ("f16", "f16"),
        ("i8", "i32"),
    ]
    for dtype, acc_dtype in types:
        for item in instructions(tp.get_target(target), dtype, acc_dtype).values():
            if item.n > 8:
                continue
            d, a = k.registers("d", acc_dtype, item.d.registers), k.registers("a", dtype, item.a.registers)
            d.fill(0), a.fill(0)
            if item.family == "mma":
                k.mma(item, d.part(), a.part(), a.part(0, item.b.registers))
            else:
                operand = ir.MatrixDescriptor(tile[0], 16, 1024, 128)
                k.wgmma_fence(d, a)
                k.wgmma(item, d.part(), operand, operand)
                k.wgmma(item, d.part(), a.part(), operand)
                k.wgmma_commit()
                k.wgmma_wait(0, d, a)
            k.write(out[k.thread_x], d.view("u32")[0])
    kernel = k.kernel(tp.get_target(target).arch)
    assert_clean(kernel)
    assert kernel.source.count("mma.sync") >= 8


def test_a_gpu_without_fp8_still_widens_it_and_waits_on_mbarriers():
    k = ir.KernelBuilder("widen", grid=1, block=32)
    signal, out = k.mbarriers("signal", 1, 32), k.output("out", "f32", 32)
    k.arrive(signal)
    k.wait(signal, 0, 0)
    narrow = [
        k.read(k.input(f"in_{dtype}", dtype, 32)[k.thread_x]) for dtype in ("e4m3", "e5m2", "e8m0", "i8")
    ]
    k.write(out[k.thread_x], sum(value.to("f32") for value in narrow))
    assert_clean(k.kernel("sm_80"))


def test_names_that_c_or_the_printer_already_use():
    k = ir.KernelBuilder("exp", grid=2, block=64)
    size = ir.size("class", 1, 100)
    source, out = k.input("float", "f32", size), k.output("threadIdx", "f32", size)
    k.shared("shared", "f32", 64)
    index = k.thread_x
    for name in (
        "int",
        "min",
        "udiv",
        "warp_id",
        "lane_id",
        "load_readonly_4B",
        "shared_memory",
        "int_1",
        "NULL",
    ):
        index = k.let(name, ir.minimum(index // 3 + k.warp + k.lane, 99))
    k.write(out[index], k.read(source[index]))
    assert_clean(k.kernel())


def test_a_loop_counter_is_wide_enough_for_its_last_step():
    k = ir.KernelBuilder("walk", grid=1, block=1)
    out = k.output("out", "u8", 2**31 - 1)
    with k.loop("i", 2**31 - 1, step=2**20) as i:
        k.write(out[i], k.read(out[i]))
    assert "for (long long i" in k.kernel().source


@pytest.mark.parametrize(("index_bits", "offset"), [(32, "block_x * 65536"), (64, "block_x * 65536LL")])
def test_offsets_have_the_tensors_width(index_bits, offset):
    k = ir.KernelBuilder("rows", grid=2**20, block=1)
    k.write(k.output("out", "f32", (2**20, 2**16), index_bits=index_bits)[k.block_x, 0], 1.0)
    assert f"out + {offset}," in k.kernel().source


def test_a_register_array_with_a_run_time_index_is_reported():
    k = ir.KernelBuilder("lookup", grid=1, block=64)
    data, held = k.output("data", "f32", 64), k.registers("held", "f32", 64)
    with k.loop("i", 64) as i:
        k.load(held.part(i, 1), data[i])
    k.write(data[k.thread_x], held[k.thread_x])
    assert any("local memory" in warning for warning in k.kernel().compile().warnings)


def test_serialised_wgmma_is_reported():
    k = ir.KernelBuilder("impatient", grid=1, block=128)
    out, tile = k.output("out", "f32", (9, 128)), k.shared("tile", "u8", 8192, align=1024)
    acc, operand = k.registers("acc", "f32", 4), ir.MatrixDescriptor(tile[0], 16, 1024, 128)
    with k.loop("step", 9) as step:
        k.wgmma_fence(acc)
        k.wgmma(ir.get_instruction("wgmma_64x8x16", "f16"), acc.part(), operand, operand, step > 0)
        k.wgmma_commit()
        k.wgmma_wait(1, acc)
        k.write(out[step, k.thread_x], acc[0])
    assert any("serialized" in warning for warning in k.kernel().compile().warnings)


def test_the_header_says_how_to_launch():
    plan = tp.plan(tp.Matmul(m=4096, n=4096, k=4096, dtype="bf16"), "h100")
    kernel = tp.lower(plan)
    header = kernel.source.partition("\n\n")[0]
    assert f"grid {plan.resources.grid}" in header and f"{plan.resources.shared_bytes} bytes" in header
    assert "a_map: dims (4096, 4096), byte strides (8192)" in header
    assert assert_clean(kernel).shared_bytes == plan.resources.shared_bytes


def test_adjacent_roles_that_share_a_warp_are_refused():
    k = tp.KernelBuilder("twice", grid=1, block=64)
    out = k.output("out", "f32", 128)
    for offset, name in ((0, "first"), (64, "second")):
        with k.role(name, 0, 2):
            k.write(out[k.thread + offset], 1.0)
    with pytest.raises(tp.InputError, match="warp 0 is in role second"):
        _ = k.kernel().source
