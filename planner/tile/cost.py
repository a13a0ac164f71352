"""The time that a kernel takes, from the work of its parts. docs/cost-model.md explains each term.

Times are whole nanoseconds and rates are picoseconds per item, so that the solver sees only integers.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from tileproof.constraints.expr import FALSE, Expr, ExprLike, lift, maximum, minimum, select
from tileproof.constraints.families.banks import BANK_BYTES
from tileproof.targets.target import Target

SCHEDULERS = 4  # an SM's, each with its own tensor core
_L2_SHARE = 6  # L2 keeps two copies of a line, and must hold the last launch's data, this one's and the next
_NONE = lift(0)


@dataclass(frozen=True)
class Constant:
    """A whole number in a unit small enough that rounding does not matter."""

    name: str
    default: int
    meaning: str

    def on(self, target: Target) -> int:
        fitted = target.calibration.constants if target.calibration else {}
        return max(1, round(fitted.get(self.name, self.default)))


CONSTANTS = (
    Constant("launch_ns", 1500, "From one kernel's end to the next one's first data."),
    Constant("cluster_ns", 200, "Launching and synchronising a cluster that only multicasts."),
    Constant("pass_ns", 600, "Starting a launch that repacks or reduces."),
    Constant("latency_ns", 520, "From asking for a tile to having it in shared memory."),
    Constant("miss_ns", 170, "More where the tile comes from device memory, no block having prefetched it."),
    Constant(
        "jitter_permille",
        20,
        "The share of a ring slot's turn that shows even so, since some loads are slow.",
    ),
    Constant("slot_ns", 25, "Setting up one slot of a ring, and prefetching for it."),
    Constant("cold_start_ns", 300, "What prefetching the first steps saves a launch."),
    Constant("prefetch_waste_permille", 110, "What memory loses to prefetches that come too early."),
    Constant("fragment_ns", 25, "What a lone warp's step waits for its first fragments, without wgmma."),
    Constant("chain_ns", 20, "From one mma.sync to the next that adds to the same results."),
    Constant("step_ns", 13, "The waits and signals of one step."),
    Constant("barrier_ns", 75, "More for a block barrier, where there is no producer."),
    Constant("plain_load_ns", 350, "Waiting for one batch of plain loads."),
    Constant("wgmma_permille", 800, "wgmma's time on a lone SM, over its time at the data sheet's rate."),
    Constant("mma_permille", 850, "The same for mma.sync, on a GPU without wgmma."),
    Constant("legacy_mma_permille", 1450, "The same for mma.sync, on a GPU that has wgmma."),
    Constant("fma_permille", 1100, "The same for fma."),
    Constant("shared_permille", 700, "Shared memory's time, over its time at 128 bytes a clock."),
    Constant("throttle_permille", 250, "What a busy chip's lower clock adds, over the data sheet's time."),
    Constant("l2_ps_per_kib", 2600, "What an SM's read of 1 KiB from L2 adds to that."),
    Constant("shared_ps_per_kib", 200, "What its moving 1 KiB of shared memory adds."),
    Constant("dram_permille", 1120, "Device memory's time, over its time at the data sheet's rate."),
    Constant("row_ps", 200, "Receiving one row of a panel, of up to 128 bytes."),
    Constant("short_row_ps", 150, "More where the tile's whole row is shorter than that."),
    Constant("request_ps_per_kib", 3800, "More for 1 KiB that the block itself asks L2 for."),
    Constant(
        "merged_permille", 600, "What is left of that outside a cluster, as neighbours' requests merge."
    ),
    Constant("filled_row_ps", 2300, "More for a row that TMA fills with zeros, being outside the tensor."),
    Constant("misaligned_ps", 1450, "More for 128 bytes that do not start on a 32-byte sector."),
    Constant("copy_ps", 30, "One thread's cp.async or plain load."),
    Constant("tile_ns", 130, "Waiting for a tile's last products, and starting the next tile's."),
    Constant("outflow_ps_per_kib", 6000, "An SM's time to send 1 KiB of results."),
    Constant("drain_ps_per_kib", 9000, "More for the last tile, whose stores nothing overlaps."),
    Constant("store_row_ps", 470, "One stored piece of a row."),
    Constant("partial_sector_ps", 1250, "More for one that covers only part of a sector."),
    Constant("staged_store_ps", 100, "One thread's trip through staging."),
    Constant("hidden_epilogue_permille", 100, "What shows of an epilogue while the next tile's steps run."),
    Constant(
        "sharing_permille", 90, "What blocks lose by sharing an SM, since they are not dealt out evenly."
    ),
    Constant(
        "load_overlap_permille", 550, "Equal times of loading and computing take this share of their sum."
    ),
    Constant("dram_overlap_permille", 610, "The same for the SMs and device memory."),
    Constant(
        "unhidden_permille", 50, "The share of the SMs' time that shows even where memory is far slower."
    ),
    Constant("reduce_ps_per_kib", 370, "The reduction's time for 1 KiB of partial sums."),
    Constant("exchange_ns", 100, "Launching a cluster that adds slices of K, and waiting for their sums."),
    Constant("exchange_ps_per_kib", 16000, "A block's time to gather and add 1 KiB of them."),
    Constant("repack_permille", 1220, "Repacking's time, over that of reading and writing at memory's rate."),
    Constant(
        "wide_cluster_permille",
        120,
        "What a step loses for every four blocks of a cluster after the first four.",
    ),
    Constant("wide_cluster_ns", 170, "What they add to the launch."),
    Constant(
        "reread_ps_per_ki",
        620,
        "Reading 1,024 elements of a resident operand again, where registers could hold it.",
    ),
    Constant("scale_ps", 1500, "A warp's loading one block scale for each lane."),
    Constant("spill_ps", 30000, "Storing and reloading one register of one warp."),
    Constant("score_ps_per_ki", 44000, "The softmax of 1,024 scores, on one SM."),
    Constant("rescale_ps_per_ki", 4400, "Rescaling 1,024 results, or adding as many FP8 sums into f32."),
    Constant("convert_ps_per_ki", 59000, "Converting 1,024 elements and storing them to shared memory."),
    Constant("statistics_ps", 950, "What one row's max and sum add to a step, whatever its length."),
    Constant("issue_permille", 22, "The share of pointwise work that takes issue slots from the products."),
    Constant("exposed_permille", 1100, "The share that also delays a lone warp, with its latencies."),
    Constant("overlap_permille", 620, "What stays of that when it overlaps the warp's own product."),
    Constant("ping_pong_permille", 640, "What stays when warpgroups take turns."),
    Constant("skew_ns", 470, "The first and last half steps of a skewed loop, which overlap nothing."),
    Constant("reload_ns", 470, "Waiting for an operand that is loaded once a tile, and not ahead."),
    Constant("restart_ns", 250, "More where a new block must first be started."),
    Constant(
        "lone_ps_per_kib", 20000, "An SM's time to stream 1 KiB from device memory that is otherwise idle."
    ),
    Constant("crowding_permille", 40, "What memory loses for each 64 KiB in flight to an SM, past 128 KiB."),
    Constant("uneven_permille", 170, "The share of its longest tile's time that an uneven batch waits for."),
    Constant("merge_slice_ns", 50, "What each slice adds to a merge, whose threads read them in turn."),
    Constant("merge_row_ps", 1000, "Storing and merging one row of one slice."),
)


@dataclass(frozen=True, eq=False)
class Work:
    """What a schedule asks of the GPU. Each part gives its share, and the shares add up."""

    # The kind of kernel:
    is_wgmma: Expr = FALSE
    is_fma: Expr = FALSE
    cluster: Expr = _NONE
    runs_ahead: Expr = FALSE
    """Loads for the next work tile start before this one is stored."""
    overlaps: Expr = FALSE
    takes_turns: Expr = FALSE
    hides_epilogue: Expr = FALSE
    """Other warps run the next work tile's steps while this one is stored."""
    defers_stores: Expr = FALSE
    """The same for its own warps, which finish the results first."""
    starts_cold: Expr = FALSE
    """It could prefetch its first steps, and does not."""
    misses: Expr = FALSE
    """The same for the later steps."""
    reads_ahead: Expr = FALSE
    """Each step waits for a load from global memory that the step before it made."""
    warps: Expr = _NONE
    """Those that compute one work tile."""
    stages: Expr = _NONE
    streams: Expr = _NONE
    """That have a slot in each stage. A step takes them in turn."""

    # For one step:
    math_clocks: Expr = _NONE
    """At the data sheet's rate."""
    chained: Expr = _NONE
    """Instructions that each wait for the sums of the one before."""
    shared_bytes: Expr = _NONE
    l2_bytes: Expr = _NONE
    """What this block asks for: under multicast, less than it receives."""
    rows: Expr = _NONE
    short_rows: Expr = _NONE
    filled_rows: Expr = _NONE
    """The mean over all tiles."""
    misaligned_lines: Expr = _NONE
    copies: Expr = _NONE
    load_batches: Expr = _NONE
    barriers: Expr = _NONE
    spilled_registers: Expr = _NONE
    scores: Expr = _NONE
    rescaled: Expr = _NONE
    converted: Expr = _NONE
    statistics: Expr = _NONE
    scales: Expr = _NONE
    """That each thread loads."""
    reread: Expr = _NONE

    # For one work tile:
    steps: Expr = _NONE
    step_parts: Expr = _NONE
    """`steps` counts in fractions of this size, where tiles differ and their mean is not whole."""
    stored_bytes: Expr = _NONE
    stored_rows: Expr = _NONE
    partial_sectors: Expr = _NONE
    staged_stores: Expr = _NONE
    activation_clocks: Expr = _NONE
    exchanged_bytes: Expr = _NONE
    """The sums that a block gathers from its cluster, its own included."""
    skews: Expr = _NONE
    reloads: Expr = _NONE
    streamed_bytes: Expr = _NONE
    """What it reads from device memory, where it shares that with no other tile."""

    # For the whole problem:
    tiles: Expr = _NONE
    tiles_per_sm: Expr = _NONE
    """On the busiest SM."""
    rounds: Expr = _NONE
    """Tiles that one block slot of that SM takes in turn."""
    least_steps: Expr = _NONE
    """At most tiles * steps, and known from the tile alone. It changes no time, only how soon the solver
    can bound one."""
    dram_bytes: Expr = _NONE
    early_prefetches: Expr = _NONE
    """How many kinds of them can come so early that a large problem evicts them."""
    partial_bytes: Expr = _NONE
    repacked_bytes: Expr = _NONE
    passes: Expr = _NONE
    last_tiles: Expr = _NONE
    """Of those that stream, how many are left when the SMs with fewer have finished."""
    in_flight: Expr = _NONE
    """The bytes that they can have under way to one SM."""
    uneven: Expr = FALSE
    """Tiles differ in length by what only the GPU knows, and nothing evens them out."""
    merged_slices: Expr = _NONE
    merged_rows: Expr = _NONE

    def __add__(self, other: "Work") -> "Work":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Work(
            *(a if b is _NONE or b is FALSE else a | b if a.sort == "bool" else a + b for a, b in pairs)
        )


def predict(w: Work, target: Target, constants: Mapping[str, ExprLike] | None = None) -> dict[str, Expr]:
    """Nanoseconds by term. The constants are the target's, or variables while they are being fitted."""
    c = {item.name: lift(constants[item.name] if constants else item.on(target)) for item in CONSTANTS}
    mhz, gbps = target.rates.clock_mhz, target.rates.dram_gbps
    # Blocks drift apart over several tiles, and then fewer of their requests merge.
    merged = select(w.tiles_per_sm > 1, (c["merged_permille"] + 1000) // 2, c["merged_permille"])
    request = c["request_ps_per_kib"] * select(w.cluster > 1, 1000, merged) // 1000
    load = (
        w.rows * c["row_ps"]
        + w.short_rows * c["short_row_ps"]
        + w.l2_bytes // 1024 * request
        + w.filled_rows * c["filled_row_ps"]
        + w.misaligned_lines * c["misaligned_ps"]
        + w.copies * c["copy_ps"]
    ) // 1000
    busy, step, stall, turn = _step(w, target, c, load)
    stores = (
        w.stored_bytes * c["outflow_ps_per_kib"] // 1024
        + w.stored_rows * c["store_row_ps"]
        + w.partial_sectors * c["partial_sector_ps"]
        + w.staged_stores * c["staged_store_ps"]
    )
    finishing = w.activation_clocks * 1000 // mhz
    epilogue = stores // 1000 + finishing
    restart = select(w.runs_ahead, 0, c["latency_ns"])  # the first tile's is part of the launch
    start = (
        select(w.runs_ahead, 0, w.skews * c["restart_ns"])
        + w.skews * c["skew_ns"]
        + w.reloads * c["reload_ns"]
    )

    # An SM's blocks share its units, but hide each other's waits.
    parts = maximum(w.step_parts, 1)
    # Only the last tile's epilogue shows in full, unless epilogues take longer than the steps.
    last = select(w.hides_epilogue, epilogue, select(w.defers_stores, stores // 1000, 0))
    epilogue = select(w.hides_epilogue, 0, select(w.defers_stores, finishing, epilogue))
    if last is not _NONE:
        epilogue += maximum(last * c["hidden_epilogue_permille"] // 1000, last - w.steps * busy)
    epilogue += select(w.hides_epilogue, 0, c["tile_ns"])
    throughput = maximum(
        w.tiles_per_sm * (w.steps * busy // parts + epilogue), w.least_steps * busy // target.sm_count
    )

    def in_rounds(rounds: Expr) -> Expr:
        # The first loads are issued at once, so only a loop with more steps than stages waits for a slot.
        stalls = maximum(rounds * w.steps // parts - w.stages * select(w.runs_ahead, 1, rounds), 0)
        stepping = rounds * (w.steps * step // parts) + stalls * stall
        # A step that stalls takes a slot's whole turn, which has a floor before the step's own time is known.
        between = rounds * (epilogue + start) + maximum(rounds - 1, 0) * restart
        return maximum(throughput, maximum(stepping, stalls * turn) + between)

    # Each case names its own rounds, so that no floor takes the fewest rounds and no sharing too.
    shared = in_rounds(w.rounds) * (1000 + c["sharing_permille"]) // 1000
    on_sm = select(w.rounds < w.tiles_per_sm, shared, in_rounds(maximum(w.rounds, w.tiles_per_sm))) + last
    moved = w.l2_bytes * c["l2_ps_per_kib"] + w.shared_bytes * c["shared_ps_per_kib"]
    drawn = w.math_clocks * c["throttle_permille"] // mhz + moved // 1024_000
    throttle = maximum(w.tiles * w.steps // parts, w.least_steps) * drawn // target.sm_count
    dram = w.dram_bytes // gbps * c["dram_permille"] // 1000
    dram += dram * (maximum(w.in_flight // 1024 - 128, 0) * c["crowding_permille"] // 64) // 1000
    is_large = w.dram_bytes > target.rates.l2_bytes // _L2_SHARE
    dram += select(
        is_large, w.dram_bytes // gbps * c["prefetch_waste_permille"] // 1000 * w.early_prefetches, 0
    )
    # A few SMs cannot keep memory busy.
    lone = w.streamed_bytes // 1024 * c["lone_ps_per_kib"] // 1000
    tail = maximum(lone - w.streamed_bytes // 1024 * w.last_tiles * 1024 // gbps, 0)
    unhidden = (on_sm + throttle) * c["unhidden_permille"] // 1000 + tail
    whole = maximum(_overlapped(on_sm + throttle, dram, c["dram_overlap_permille"]), dram + unhidden)
    whole += select(w.uneven, lone * c["uneven_permille"] // 1000, 0)
    merge = w.merged_slices * c["merge_slice_ns"] + w.merged_rows * c["merge_row_ps"] // 1000
    exchange = c["exchange_ns"] + w.exchanged_bytes // 1024 * c["exchange_ps_per_kib"] // 1000
    merge += select(w.exchanged_bytes > 0, w.rounds * exchange, 0)
    return {
        "launch": c["launch_ns"]
        + select((w.cluster > 1) & (w.exchanged_bytes == 0), c["cluster_ns"], 0)
        + _wide(w) * c["wide_cluster_ns"]
        + select(w.barriers > 0, 0, w.stages * c["slot_ns"])
        + select(w.starts_cold, c["cold_start_ns"], 0)
        + w.passes * c["pass_ns"],
        "fill and drain": load + w.stored_bytes * c["drain_ps_per_kib"] // 1024_000,
        "main loop": on_sm - w.rounds * epilogue - last,
        "epilogue": w.rounds * epilogue + last,
        "throttling": throttle,
        "waiting for memory": whole - on_sm - throttle,
        "split-K reduction": w.partial_bytes // 1024 * c["reduce_ps_per_kib"] // 1000 + merge,
        "repacking": 2 * w.repacked_bytes // gbps * c["repack_permille"] // 1000,
    }


def _step(w: Work, target: Target, c: Mapping[str, Expr], load: Expr) -> tuple[Expr, Expr, Expr, Expr]:
    """For how long a step keeps the SM busy, takes a block on its own, and waits for a slot; and a slot's turn."""
    mma = c["legacy_mma_permille" if "wgmma" in target.instruction_sets else "mma_permille"]
    pace = select(w.is_wgmma, c["wgmma_permille"], select(w.is_fma, c["fma_permille"], mma))
    schedulers = minimum(maximum(w.warps, 1), SCHEDULERS)
    shared = w.shared_bytes // (target.limits.banks * BANK_BYTES) * c["shared_permille"]
    products = maximum(w.math_clocks * SCHEDULERS // schedulers * pace, shared) // target.rates.clock_mhz
    products += (
        w.statistics * c["statistics_ps"]
        + w.reread // 1024 * c["reread_ps_per_ki"]
        + w.scales * w.warps * c["scale_ps"]
        + w.spilled_registers * w.warps * c["spill_ps"]
    ) // 1000
    pointwise = (
        w.scores * c["score_ps_per_ki"]
        + w.rescaled * c["rescale_ps_per_ki"]
        + w.converted * c["convert_ps_per_ki"]
    )
    pointwise = pointwise // 1024_000 * SCHEDULERS // schedulers
    hidden = minimum(products, pointwise)
    compute = maximum(products, pointwise) + hidden * c["issue_permille"] // 1000 + c["step_ns"]
    busy = _overlapped(compute, load, c["load_overlap_permille"])
    busy += busy * (_wide(w) * c["wide_cluster_permille"]) // 1000

    exposed = c["exposed_permille"] * select(w.overlaps, c["overlap_permille"], 1000) // 1000
    exposed = exposed * select(w.takes_turns, c["ping_pong_permille"], 1000) // 1000
    company = maximum(w.warps // SCHEDULERS, 1)
    delays = w.barriers * c["barrier_ns"] + hidden * exposed // 1000 // company
    delays += select(w.is_wgmma, 0, c["fragment_ns"] // company)
    # A slot is loaded, waited for, and then held for two turns before it can be loaded again.
    latency = c["latency_ns"] + select(w.misses, c["miss_ns"], 0)
    slot_life = latency + (load + 2 * compute) // maximum(w.streams, 1)
    turn = slot_life // maximum(w.stages, 1)
    stall = maximum(turn - busy - delays, select(w.barriers > 0, 0, turn * c["jitter_permille"] // 1000))
    alone = maximum(
        busy + delays + w.load_batches * c["plain_load_ns"],
        w.chained * c["chain_ns"],
        select(w.reads_ahead, c["latency_ns"] * 3 // 4, 0),
    )
    return busy, alone, stall, turn


def _wide(w: Work) -> Expr:
    return maximum(w.cluster - 1, 0) // 4


def _overlapped(a: Expr, b: Expr, permille: Expr) -> Expr:
    return maximum(a, b, (a + b) * permille // 1000)
