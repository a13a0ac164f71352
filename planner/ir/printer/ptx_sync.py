"""PTX that orders work: fences, barriers, mbarriers, groups of asynchronous operations."""

from tileproof.constraints.ctext import CText
from tileproof.constraints.expr import integer
from tileproof.planner.ir.memory import cursor_place
from tileproof.planner.ir.printer.helpers import INLINE, Helpers, asm

# name: (what it does, PTX)
_PLAIN = {
    "cp_async_commit": ("Closes this thread's group of cp.async copies.", "cp.async.commit_group;"),
    "tma_store_commit": ("Closes this thread's group of TMA stores.", "cp.async.bulk.commit_group;"),
    "wgmma_commit": ("Closes this warpgroup's group of wgmmas.", "wgmma.commit_group.sync.aligned;"),
    "wgmma_fence": ("Orders register accesses before the wgmmas that follow.", "wgmma.fence.sync.aligned;"),
    "fence_async_proxy": (
        "Makes this thread's shared writes visible to TMA and wgmma.",
        "fence.proxy.async.shared::cta;",
    ),
    "fence_barrier_init": (
        "Publishes initialised mbarriers at the next cluster barrier.",
        "fence.mbarrier_init.release.cluster;",
    ),
    "cluster_sync": (
        "Waits for every thread of the cluster, and orders their memory accesses.",
        "barrier.cluster.arrive; barrier.cluster.wait;",
    ),
    "cluster_sync_relaxed": (
        "Waits for every thread of the cluster, without the cost of flushing earlier writes.",
        "barrier.cluster.arrive.relaxed; barrier.cluster.wait;",
    ),
}

# name: (what it does, PTX that takes the constant N)
_COUNTED = {
    "cp_async_wait": ("Waits until at most N groups of copies are in flight.", "cp.async.wait_group %0;"),
    "tma_store_wait": (
        "Waits until at most N groups of TMA stores still read shared memory.",
        "cp.async.bulk.wait_group.read %0;",
    ),
    "wgmma_wait": ("Waits until at most N groups are in flight.", "wgmma.wait_group.sync.aligned %0;"),
    "shrink_registers": (
        "The warpgroup gives up all but N registers a thread.",
        "setmaxnreg.dec.sync.aligned.u32 %0;",
    ),
    "grow_registers": (
        "The warpgroup waits until it can have N registers a thread.",
        "setmaxnreg.inc.sync.aligned.u32 %0;",
    ),
}


def plain(helpers: Helpers, name: str) -> str:
    """The statement that calls one of the helpers without arguments."""
    return f"{helpers.instruction(name, *_PLAIN[name])}();"


def counted(helpers: Helpers, name: str, count: int) -> str:
    about, ptx = _COUNTED[name]
    helpers.function(name, about, "", asm(ptx, inputs=['"n"(N)']), template="int N")
    return f"{name}<{count}>();"


def named_barrier(helpers: Helpers, wait: bool) -> str:
    verb = "sync" if wait else "arrive"
    about = f"{'Waits' if wait else 'Arrives, without waiting,'} at named barrier `id` of `threads` threads."
    ptx = f"bar.{verb} %0, %1;"
    return helpers.instruction(
        f"barrier_{verb}", about, ptx, "int id, int threads", '"r"(id)', '"r"(threads)'
    )


def follow_previous_kernel(helpers: Helpers) -> str:
    return helpers.function(
        "follow_previous_kernel",
        "Waits for the stream's previous kernel and its writes, then lets the next one start its set-up.",
        "",
        "#if __CUDA_ARCH__ >= 900",
        asm("griddepcontrol.wait;"),
        asm("griddepcontrol.launch_dependents;"),
        "#endif",
    )


def elect_first_lane(helpers: Helpers) -> str:
    return helpers.function(
        "elect_first_lane",
        "An election in which only the warp's first lane takes part, so it is always true.",
        "",
        "unsigned elected;",
        asm("{ .reg .pred p; elect.sync _|p, 1; selp.u32 %0, 1, 0, p; }", ['"=r"(elected)']),
        "return elected;",
        returns="bool",
    )


def mbarrier_init(helpers: Helpers) -> str:
    return helpers.function(
        "mbarrier_init",
        "Sets `count` consecutive mbarriers to expect `arrivals` in each phase.",
        "unsigned first, int count, int arrivals",
        "for (int i = 0; i < count; ++i)",
        "  " + asm("mbarrier.init.shared.b64 [%0], %1;", inputs=['"r"(first + 8 * i)', '"r"(arrivals)']),
    )


def mbarrier_wait(helpers: Helpers) -> str:
    test = "try_wait" if helpers.sm >= 90 else "test_wait"
    ptx = [
        "{ .reg .pred done;",
        f"  retry: mbarrier.{test}.parity.shared.b64 done, [%0], %1;",
        "  @!done bra retry; }",
    ]
    body = asm(ptx, inputs=['"r"(barrier)', '"r"(parity)'])
    about = "Waits until the phase with this parity is over."
    return helpers.function("mbarrier_wait", about, "unsigned barrier, int parity", body)


def mbarrier_arrive(helpers: Helpers, expect: bool = False, remote: bool = False) -> str:
    """Its arguments are the barrier, then the bytes if `expect`, then the rank if `remote`."""
    name, about, parameters = "mbarrier_arrive", "Arrives once", ["unsigned barrier"]
    opcode, tail = "mbarrier.arrive", ""
    if expect:
        name, about = f"{name}_expect", f"{about}, announcing `bytes` of TMA traffic"
        parameters, opcode, tail = [*parameters, "int bytes"], f"{opcode}.expect_tx", ", %1"
    ptx = [f"{opcode}.shared.b64 _, [%0]{tail};"]
    if remote:
        name, about = f"{name}_remote", f"{about}, on this barrier's twin in block `rank` of the cluster"
        ptx = [
            f"{{ .reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %{len(parameters)};",
            f"  {opcode}.shared::cluster.b64 _, [twin]{tail}; }}",
        ]
        parameters.append("int rank")
    inputs = [f'"r"({parameter.split()[1]})' for parameter in parameters]
    return helpers.function(name, f"{about}.", ", ".join(parameters), asm(ptx, inputs=inputs))


def cursor_type(helpers: Helpers) -> str:
    text = f"""template <int Stages>
struct Cursor {{
  int slot, phase;
  {INLINE} void advance() {{
    const bool wraps = slot == Stages - 1;
    slot = wraps ? 0 : slot + 1;
    phase ^= wraps;
  }}
}};"""
    return helpers.define("Cursor", "A place in a ring: the slot, and the parity to wait for there.", text)


def skip_slots(helpers: Helpers) -> str:
    cursor_type(helpers)
    text, passed, stages = CText(), integer("passed", 0, 2**31 - 1), integer("Stages", 1, 2**31 - 1)
    slot, flipped = map(text, cursor_place(passed, stages))
    helpers.divisions(text)
    return helpers.function(
        "skip_slots",
        "Advances a cursor `count` times.",
        "Cursor<Stages>& cursor, unsigned count",
        "const unsigned passed = cursor.slot + count;",
        f"cursor.slot = {slot.text};",
        f"cursor.phase ^= {flipped.text};",
        template="int Stages",
    )
