"""What means nothing is refused by the printer and the simulator, and is never proved."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

import tileproof as tp
from tileproof.ir import apply, pack, shuffle_up, size
from tileproof.planner.analysis.simulator import SimulationFault, simulate
from tileproof.planner.ir.printer import print_module
from tileproof.planner.ir.signature import Signature, check_pointers
from tileproof.planner.ir.statements import Assign, Statement, Store
from tileproof.planner.ir.values import Value


def other():
    return tp.KernelBuilder("other", 1, 32)


def in_role(*arguments):
    def build(k):
        with k.role("part", *arguments):
            pass

    return build


def namesake(variable):
    """The first variable has left its block, and a second has its name and range."""

    def build(k):
        tile = k.shared("tile", "f32", (2, 4))
        ring = k.ring("ring", [tile], consumer_warps=1)
        with k.when(k.thread < 32):
            first = variable(k, ring, 0)
        variable(k, ring, 1)
        k.read(tile[first, 0])

    return build


def registers_of_a_closed_block(k):
    with k.when(k.thread < 3):
        inner = k.registers("inner", "f32")
    k.registers("inner", "f32")
    inner[0] = 1


def loop_variable_whose_name_is_taken_again(k):
    with k.loop("i", 1000) as old:
        pass
    with k.loop("i", 4):
        k.read(k.input("x", "f32", 4)[old])


def index_whose_name_is_taken_again(k):
    value = k.read(k.input("ids", "i32", 64)[k.thread])
    with k.when(k.thread < 3):
        old = k.index(value)
    k.index(value & 3)
    k.read(k.input("x", "f32", 4)[old])


def produce_inside_produce(k):
    ring = k.ring("r", [k.shared("s", "f32", (2, 4))], consumer_warps=1)
    with k.produce(ring), k.produce(ring):
        pass


FAULTS = [
    (loop_variable_whose_name_is_taken_again, "outside its scope"),
    (index_whose_name_is_taken_again, "outside its scope"),
    (produce_inside_produce, "inside another"),
    (lambda k: k.input("x", "f32", size("element.0", 1, 4)), "needs a name"),
    (lambda k: k.input("x", "f32", size("n", 1, 4, multiple_of=0)), "multiple_of must be 1 or more"),
    (lambda k: k.read(k.input("x", "f32", 7)[k.thread * 2**60 % 7]), "64 bits"),
    (lambda k: k.write(k.output("out", "f32", 1)[0], None), "not a value"),
    (lambda k: k.tensor_map(k.input("x", "f32", (256,) * 5), (256,) * 5), "bytes in the box"),
    (lambda k: k.async_wait(True), "in flight"),
    (lambda k: (k.mbarriers("m", 4, 1), k.mbarriers("n", 1, 1, offset=24)), "overlap"),
    (lambda k: (k.mbarriers("m", 4, 1), k.shared("s", "u8", 4, offset=31)), "overlap"),
    (lambda k: (k.shared("s", "f32", 4), k.write(other().shared("s", "f32", 64)[k.thread], 1)), "another"),
    (lambda k: k.read(other().input("x", "f32", 64)[0]), "another"),
    (lambda k: k.wait(other().mbarriers("m", 1, 1), 0, 0), "another"),
    (lambda k: k.write(k.output("out", "f32", 1)[0], other().scalar("alpha")), "another"),
    (lambda k: k.write(k.output("out", "f32", 1)[0], other().registers("r", "f32")[0]), "outside its scope"),
    (lambda k: k.write(k.output("out", "f32", 9)[size("n", 0, 8)], 0), "outside its scope"),
    (registers_of_a_closed_block, "outside its scope"),
    (namesake(lambda k, ring, turn: k.let("row", (k.thread + turn) % 2)), "row is used outside"),
    (namesake(lambda k, ring, turn: k.acquire(ring)), "slot is used outside"),
    (lambda k: k.read(k.input("x", "f32", 4)), "source of k.read must be an address"),
    (lambda k: k.load(k.registers("r", "f32"), k.input("x", "f32", 4)[0]), "must be a fragment"),
    (lambda k: k.release(k.mbarriers("m", 1, 1)), "must be Ring, not MBarriers"),
    (lambda k: k.ring("r", k.shared("s", "f32", (2, 4)), consumer_warps=1), "a list of SharedBuffers"),
    (lambda k: k.tma_prefetch(k.input("x", "f32", 4), (0,)), "must be a tensor map"),
    (lambda k: k.wgmma_fence(k.registers("r", "f32").part()), "must be an array"),
    (lambda k: k.mbarriers("m", k.thread, 1), "count of k.mbarriers must be a constant"),
    (lambda k: k.scalar(size("n", 0, 2**63)), "only 64 bits"),
    (lambda k: k.shared("s", "f32", ()), "at least one axis"),
    (lambda k: pack("f16"), "not 0"),
    (lambda k: (k.input("a", "f32", size("n", 1, 4)), k.input("b", "f32", size("n", 1, 9))), "two sizes"),
    (lambda k: k.input("x", "f32", (4, 4), (-4, 1)), "negative"),
    (lambda k: k.input("x", "f32", -4), "extent"),
    (lambda k: k.input("x", "f32", k.thread + 1), "thread_x"),
    (lambda k: k.input("x", "f32", 4, index_bits=16), "index_bits"),
    (lambda k: k.input("x", "f32", 4, values=(0, 3)), "integers"),
    (lambda k: k.input("x", "u8", 4, values=(0, 300)), "cannot hold"),
    (lambda k: k.write(k.input("x", "i32", 64, values=(0, 3))[k.thread], 9), "cannot be written"),
    (lambda k: k.shared("s", "f32", 4, offset=-16), "offset"),
    (lambda k: k.write(k.shared("s", "f32", (2, 32), (0, 1))[k.warp, k.lane], 1), "each entry spans 32"),
    (lambda k: k.input("x", "f32", 4, partial=True), "only an output"),
    (lambda k: k.output("out", "i32", 4, arbitrary=True), "only a workspace"),
    (lambda k: k.shared("s", "f32", 1 << 24), "shared memory"),
    (lambda k: k.mbarriers("m", 1, 0), "arrivals"),
    (lambda k: k.mbarriers("m", 1, 1 << 20), "arrivals"),
    (lambda k: k.mbarriers("m", 0, 1), "number of mbarriers"),
    (lambda k: k.mbarriers("m", 1, 1, offset=4), "steps of 8"),
    (lambda k: k.ring("r", [k.shared("s", "f32", (2, 4))], consumer_warps=0), "arrivals"),
    (lambda k: k.ring("r", [k.shared("s", "f32", (2, 4))], consumer_warps=1, offset=8), "overlap"),
    (lambda k: k.arrive(k.mbarriers("m", 1, 1), 0, 1 << 20), "bytes announced"),
    (lambda k: k.arrive(k.mbarriers("m", 1, 1), rank=1), "rank"),
    (lambda k: k.barrier(16), "id of a barrier"),
    (lambda k: k.barrier(1, 0), "threads of a barrier"),
    (lambda k: k.async_wait(-1), "in flight"),
    (lambda k: k.registers("r", "f32", 0), "elements of r"),
    (lambda k: k.copy(k.shared("s", "f32", 4)[0], k.input("x", "f32", 4)[0], 3), "not 12"),
    (lambda k: k.read(k.input("x", "f32", 4)[k.thread < 1]), "number"),
    (lambda k: k.atomic("max", k.input("x", "f32", 4)[0], 1), "no atomic max of f32"),
    (lambda k: k.write(k.output("out", "i32", 64)[k.thread], shuffle_up(k.lane, -1)), "cannot be -1"),
    (in_role(1, 2), "warps of role"),
    (in_role(-1, 1), "first warp"),
    (in_role(0, 2, 100), "registers of role"),
]


def assert_refused(module, words):
    with pytest.raises(tp.InputError, match=words):
        print_module(module)
    with pytest.raises(SimulationFault, match=words):
        simulate(module, {})


@pytest.mark.parametrize(("fault", "words"), FAULTS)
def test_a_malformed_kernel_reaches_no_compiler_and_no_proof(fault, words):
    k = tp.KernelBuilder("malformed", 1, 64)
    with pytest.raises(tp.InputError, match=words):
        fault(k)
        assert_refused(k.module(), words)
        report = tp.verify(k)
        assert "proved" not in {obligation.status for obligation in report.obligations}
        raise tp.InputError(report.findings[0].message)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: tp.KernelBuilder("k", (1, 1, 1, 4), 32), "three axes"),
        (lambda: tp.KernelBuilder("k", 1, (8, 2, 2, 2)), "three axes"),
        (lambda: tp.KernelBuilder("k", 0, 32), "0 blocks"),
        (lambda: tp.KernelBuilder("k", 1, 0), "threads"),
        (lambda: tp.KernelBuilder("k", 32, 32, cluster=32), "cluster"),
        (lambda: apply("sqrt", 1.0, 2.0), "takes 1"),
        (lambda: apply("sin", 1.0), "unknown function"),
        (lambda: apply("add", other().lane, 2) + 0.5, "not a value of i32"),
        (lambda: pack("f16", 1.0, 2.0, 3.0), "holds 2"),
    ],
)
def test_what_is_refused_at_once(make, words):
    with pytest.raises(tp.InputError, match=words):
        make()


@dataclass(frozen=True, eq=False)
class NewStatement(Statement):
    pass


@dataclass(frozen=True, eq=False)
class NewValue(Value):
    pass


class NewStore(Store):
    pass


@pytest.mark.parametrize(
    "stranger",
    [
        lambda assign, store: NewStatement(),
        lambda assign, store: Assign(assign.target, NewValue("f32")),
        lambda assign, store: NewStore(store.target, store.source, store.guard),
    ],
)
def test_a_kind_that_the_ir_does_not_know_leaves_every_obligation_open(stranger):
    k = tp.KernelBuilder("new", 1, 32)
    k.write(k.output("out", "f32", 32)[k.thread], 0)
    program = k.program()
    module = replace(
        k.module(), programs=(replace(program, body=(*program.body, stranger(*program.body[1:]))),)
    )
    assert {obligation.status for obligation in tp.verify(module).obligations} == {"unknown"}
    assert_refused(module, "New")


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_89", "sm_90"])
@pytest.mark.parametrize(
    ("dtype", "atomic"), [("f16", True), ("bf16", True), ("bf16", False), ("e4m3", False)]
)
def test_types_are_proved_only_where_they_compile(arch, dtype, atomic):
    k = tp.KernelBuilder("types", 1, 32)
    at, value = k.input("x", dtype, 32)[k.thread], apply("max_nan", k.scalar("alpha"), 0)
    k.atomic("add", at, value) if atomic else k.write(at, value)
    if tp.verify(k.kernel(arch)).ok:
        k.kernel(arch).compile()
    else:
        with pytest.raises(tp.CompileError, match="requires"):
            k.kernel(arch).compile()


def test_an_input_that_is_written_may_overlap_no_other():
    k = tp.KernelBuilder("aliases", 1, 32)
    first, _, _ = (k.input(name, "i32", 32) for name in "abc")
    k.atomic("add", first[0], np.int32(1))
    placed = list(Signature(k.module()).place({}).values())
    check_pointers(placed, [0, 128, 128])
    with pytest.raises(tp.InputError, match="c overlaps a"):
        check_pointers(placed, [0, 256, 16])
