"""What the source computes, compiled for the host, against what the verifier proves."""

import random
import re
import shutil
import subprocess

import pytest

import tileproof as tp
from tileproof import ir
from tileproof.constraints.evaluate import evaluate
from tileproof.constraints.expr import variables
from tileproof.planner.ir.memory import cursor_place
from tileproof.planner.ir.printer import ptx_sync
from tileproof.planner.ir.printer.helpers import Helpers
from tileproof.planner.ir.printer.names import Names
from tileproof.planner.ir.printer.operands import Operands
from tileproof.targets.dtypes import itemsize


def numbers_shown(folder, helpers, lines):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    head = ["#include <cstdio>", "#define __device__", "#define __forceinline__", *helpers.definitions]
    head.append('#define show(x) printf("%lld ", (long long)(x))')
    (folder / "main.cpp").write_text("\n".join([*head, "int main() {", *lines, "}"]))
    subprocess.run(["g++", "-w", "-ftrapv", "main.cpp"], cwd=folder, check=True)
    shown = subprocess.run(["./a.out"], cwd=folder, check=True, capture_output=True, text=True).stdout
    return list(map(int, shown.split()))


def test_an_address_is_the_offset_that_is_proved(tmp_path):
    rng, helpers, lines, expected = random.Random(0), Helpers(90), [], []
    for _ in range(150):
        dtype, c_type = rng.choice([("u8", "char"), ("f16", "short"), ("f32", "float")])
        strides = [ir.size(f"s{n}", rng.randrange(2), rng.choice((99, 2**29 - 1, 2**38))) for n in range(2)]
        strides = [*(rng.choice((stride, stride, 2**20)) for stride in strides), 1]
        k = ir.KernelBuilder("any", grid=1, block=1)
        x = k.input("x", dtype, (2**21,) * 3, strides, index_bits=64)
        indices = (ir.size(f"i{n}", 0, 2**20) for n in range(3))
        address = x[tuple(rng.choice((i, 2 * i + 1, 2**20 - i, 7)) for i in indices)]
        given = variables(address.offset)
        values = {name: rng.choice((var.hi, rng.choice(var.domain))) for name, var in given.items()}
        declared = [f"{'int' if given[n].hi < 2**31 else 'long'} {n} = {v};" for n, v in values.items()]
        text = Operands(k.program(), helpers, Names(())).address(address)
        lines.append(f"{{ {c_type}* x = 0; {' '.join(declared)} show({text}); }}")
        expected.append(evaluate(address.offset, values) * itemsize(dtype))
    assert 30 < sum("(char*)" in line for line in lines) < 120
    assert numbers_shown(tmp_path, helpers, lines) == expected


def test_a_cursor_is_where_the_proofs_take_it_to_be(tmp_path):
    rng, helpers, lines, expected = random.Random(0), Helpers(90), [], []
    skip = ptx_sync.skip_slots(helpers)
    for stages in range(1, 11):
        lines.append(f"Cursor<{stages}> c{stages} = {{0, 0}};")
        passed = 0
        for count in rng.choices((None, None, None, 0, 1, stages, 3 * stages + 2, 2**31 - stages - 1), k=30):
            lines.append(f"c{stages}.advance();" if count is None else f"{skip}(c{stages}, {count});")
            lines.append(f"show(c{stages}.slot); show(c{stages}.phase);")
            passed += 1 if count is None else count
            expected += cursor_place(passed, stages)
    assert numbers_shown(tmp_path, helpers, lines) == expected


def test_an_offset_that_cannot_be_printed_is_not_proved():
    k = ir.KernelBuilder("far", grid=1, block=1)
    x = k.input("x", "f32", (4, 4), (ir.size("pitch", 0, 2**40), 1), index_bits=64)
    row = k.index(k.read(k.input("rows", "i32", 1)[0]))
    k.write(k.output("out", "f32", 1)[0], k.read(x[row, 0], (row >= 0) & (row < 4)))
    assert "only 64 bits" in tp.verify(k).findings[0].message


@pytest.mark.parametrize("beside", [None, "read", "write", "tma", "barrier"])
def test_only_prefetches_run_before_the_wait_for_the_previous_kernel(beside):
    k = ir.KernelBuilder("early", grid=1, block=32, dependent_launch=True)
    x, out = k.input("x", "f32", (8, 8)), k.output("out", "f32", 32)
    box, tile = k.tensor_map(x, (8, 8)), k.shared("tile", "f32", (8, 8), align=128)
    with k.when(k.thread < 2), k.loop("i", 2):
        k.tma_prefetch(box, (k.let("row", k.thread + 1), 0))
        {
            None: lambda: None,
            "read": lambda: k.read(x[0, 0]),
            "write": lambda: k.write(out[0], 1.0),
            "tma": lambda: k.tma_load(tile[0, 0], box, (0, 0), k.mbarriers("full", 1, 1)),
            "barrier": k.barrier,
        }[beside]()
    k.write(out[k.thread], 1.0)
    before, after = k.kernel().source.partition("__global__")[2].split("follow_previous_kernel();")
    assert re.findall(r"\b(?:tma|load|store)_\w+", before) == ["tma_prefetch_2d"] * (beside is None)
    assert "store_global" in after
