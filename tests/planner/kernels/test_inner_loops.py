"""The loops of mma.sync and fma, which run a slice behind their reads, and the operands that fma turns."""

import pytest
from matmul_settings import FMA, thread_tiles
from witnesses import simulator

import tileproof as tp
from tileproof.planner.ir import statements as s
from tileproof.planner.ir.program import all_statements
from tileproof.planner.tools.validation.comparison import compare

TURNED = {
    "ragged": tp.Matmul(m=37, n=50, k=45, dtype="f32", b_layout="nk", batch=2),
    "convolution": tp.Conv2d(2, 5, 6, 12, 9, 3, padding=1, dtype="f32"),
    "several axes": tp.Compute(
        "out[b,t,o] = sum(a[t,b,h,d] * w[h,o,d])", {"b": 3, "t": 7, "o": 18, "h": 3, "d": 10}, "f32"
    ),
}


@pytest.mark.parametrize("name", TURNED)
def test_fma_is_right_on_operands_that_are_repacked(name):
    op, pins = TURNED[name], {"repack_a": 1, "repack_b": 1, "tile_m": 32, "tile_n": 32, "tile_k": 16}
    kernel, inputs = tp.lower(tp.plan(op, "a100", where=pins | {"split_k": 1})), op.random_inputs()
    assert compare(op, inputs, kernel.simulate(**inputs, detect_races=True)).check().outcome == "passed"


REPACKED = FMA.but(repack_a=1, load_a="sync")
UNTURNED = {
    "a side that is not whole vectors": REPACKED.but(thread_tiles(3, 4, 2, 16)),
    "padding on more rows than fit": REPACKED.of(b_layout="nk").but(
        thread_tiles(2, 1, 2, 16), tile_k=512, padding=512, swizzle=0
    ),
    "offsets past 32 bits": REPACKED.of(m=1, n=4, k=4096, batch=1 << 15),
}


@pytest.mark.parametrize("name", UNTURNED)
def test_a_repacked_operand_is_not_turned_where_that_would_break_a_rule(name):
    assert UNTURNED[name].broken() == []


def test_fma_is_right_on_an_operand_that_is_repacked_and_not_turned():
    assert simulator(UNTURNED["a side that is not whole vectors"].of(m=7, n=20, k=40), False) is None


@pytest.mark.parametrize(("registers", "lags"), [(255, True), (208, False)])
def test_mma_multiplies_before_it_refills_only_where_the_registers_allow(registers, lags):
    pins = {"tile_m": 128, "tile_n": 256, "warp_tile_m": 64, "warp_tile_n": 64, "registers": registers}
    kernel = tp.lower(tp.plan(tp.Matmul(m=4096, n=4096, k=4096, dtype="bf16"), "a100", where=pins))
    kinds = [
        type(x) for x in all_statements(kernel.ir.programs[0].body) if isinstance(x, s.Mma | s.AsyncCommit)
    ]
    assert kinds[1] is (s.Mma if lags else s.AsyncCommit)
    assert kernel.compile().spill_bytes == 0
