"""Which query tiles a block takes, and which keys each of them sees."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tileproof.constraints.expr import Expr, ExprLike, ceil_div, lift, maximum, minimum, select
from tileproof.constraints.rule import Rule
from tileproof.planner.kernels.attention.arguments import Arguments, Sequence
from tileproof.planner.kernels.attention.fields import AttentionFields
from tileproof.planner.kernels.attention.rows import QueryTile
from tileproof.planner.kernels.attention.work_table import WorkTable
from tileproof.planner.tile.cost import Work
from tileproof.planner.tile.fields import known
from tileproof.planner.tile.schedulers import Scheduler
from tileproof.targets.dtypes import itemsize

_STEP_PARTS = 4  # a causal tile's mean steps are not whole


@dataclass(eq=False)
class QueryOrder(Scheduler[QueryTile]):
    """Blocks that run together share keys, which stay in L2. Late, heavy causal tiles go first."""

    f: AttentionFields
    arguments: Arguments
    table: WorkTable

    @property
    def covered(self) -> list[tuple[Expr, Expr]]:
        keys = self.arguments.seq_kv + select(self.f.merges, 1, 0)  # an empty slice starts past the end
        return [(self.arguments.seq_q, self.f.tile_q), (keys, self.f.tile_kv)]

    @property
    def q_tiles(self) -> Expr:
        return ceil_div(self.arguments.seq_q, self.f.packing.queries)

    @property
    def items_per_head(self) -> Expr:
        return select(self.f.pair_tiles, ceil_div(self.q_tiles, 2), self.q_tiles)

    @property
    def across(self) -> Expr:
        """The tiles that have the same queries and keys, and other heads or columns."""
        return self.f.packing.head_tiles * self.f.split_v

    @property
    def items(self) -> Expr:
        f = self.f
        if f.op.varlen:
            return self.table.slots * self.across
        return f.op.size("batch") * f.split_kv * self.across * self.items_per_head

    def rules(self) -> Iterator[Rule]:
        yield from super().rules()
        f = self.f
        sentence = "`tile_heads` divides `tile_q`. It also divides heads / kv_heads, or is at least that."
        group = f.packing.group
        fits = (f.tile_q % f.tile_heads == 0) & ((group % f.tile_heads == 0) | (f.tile_heads >= group))
        yield Rule(
            "tile_heads_divide",
            "lowering",
            sentence,
            fits,
            detail=lambda value: f"{value(f.tile_heads)} heads, {value(f.tile_q)} rows and groups of {group}",
        )

    def keys_end(self, sequence: Sequence, query: Expr) -> Expr:
        """One past the last key that a query sees. A causal mask aligns the last query to the last key."""
        if not self.f.op.causal:
            return sequence.keys
        return minimum(maximum(query + 1 + (sequence.keys - sequence.queries), 0), sequence.keys)

    def keys_begin(self, sequence: Sequence, query: Expr) -> Expr:
        window = self.f.op.window
        return maximum(self.keys_end(sequence, query) - window, 0) if window else lift(0)

    def first_key(self, tile: QueryTile, step: ExprLike) -> Expr:
        """A tile walks its keys last block first, so that masked blocks come first."""
        block = tile.first_block + maximum(tile.steps - 1 - step, 0)
        return self.k.let(
            "first_key", minimum(block, ceil_div(tile.sequence.keys.hi, self.f.tile_kv)) * self.f.tile_kv
        )

    @property
    def has_empty_tiles(self) -> bool:
        """Whether a tile may have nothing to do for want of keys, and not only through the causal mask."""
        return self.f.op.ragged or bool(known(self.f.merges))

    @property
    def masks_first_step(self) -> bool:
        op = self.f.op
        return op.causal or self.has_empty_tiles or op.size("seq_kv").factor % int(self.f.tile_kv) != 0

    @property
    def masks_later_steps(self) -> bool:
        """Whether an edge of the mask can cross a block of a tile's keys other than the last."""
        op, queries = self.f.op, int(self.f.packing.queries)
        if not op.causal or op.window or op.size("seq_q").hi == 1:
            return bool(op.window)
        shift = op.size("seq_kv") - op.size("seq_q")
        return op.ragged or int(self.f.tile_kv) % queries != 0 or shift.factor % queries != 0

    @contextmanager
    def tiles_of(self, item: Expr) -> Iterator[QueryTile]:
        k, f, across = self.k, self.f, self.across
        if known(f.work_table):
            slot = k.let("slot_number", item // across)
            number, q_tile, slices = self.table.read(slot)
            yield self._tile(self.arguments.sequence(k, number), item % across, q_tile, slices, slot)
            return
        tiles, per_head = self.q_tiles, self.items_per_head
        head_index, place = k.let("head_index", item // per_head), k.let("place", item % per_head)
        entry, head = k.let("entry", head_index // across), k.let("head", head_index % across)
        sequence = self.arguments.sequence(k, k.let("sequence", entry // f.split_kv))
        with k.loop("half", select(f.pair_tiles, minimum(tiles - 2 * place, 2), 1)) as half:
            q_tile = select(half == 0, maximum(tiles - 1 - place, 0), place)
            yield self._tile(sequence, head, q_tile, (entry % f.split_kv, f.split_kv), entry)

    def _tile(
        self, sequence: Sequence, across: Expr, q_tile: Expr, slices: tuple[Expr, Expr], entry: Expr
    ) -> QueryTile:
        """`slices` is this one's number, and their count: 0 in a slot of the work table that is not in use."""
        k, f, queries = self.k, self.f, self.f.packing.queries
        first = k.let("first_query", q_tile * queries)
        begin = k.let("first_block", self.keys_begin(sequence, first) // f.tile_kv)
        blocks = maximum(ceil_div(self.keys_end(sequence, first + (queries - 1)), f.tile_kv) - begin, 0)
        (number, count), steps = slices, blocks
        if known(f.merges):
            blocks, parts = k.let("blocks", blocks), maximum(count, 1)
            skipped = k.let("skipped_blocks", minimum(number * blocks // parts, blocks))
            steps = maximum(minimum((number + 1) * blocks // parts, blocks) - skipped, 0)
            begin += skipped
        steps = k.let("steps", select(count > 0, steps, 0))
        # A block with one tile skips it if it is empty. Else it takes a masked step, which keeps the producers
        # within a tile of the consumers, as the proof of the rings needs.
        if not self.has_empty_tiles:
            steps = k.let("steps", maximum(steps, 1))
        elif known(self.persistent):
            begin = select(steps > 0, begin, ceil_div(sequence.keys, f.tile_kv))
            steps = k.let("steps", maximum(steps, 1))
        begin = k.let("first_block", begin)
        head = k.let("first_head", across // f.split_v * f.packing.real_heads)
        return QueryTile(steps, sequence, head, first, begin, k.let("part", across % f.split_v), entry)

    def work(self) -> Work:
        f, op, seq_q, seq_kv = self.f, self.f.op, self.arguments.seq_q, self.arguments.seq_kv
        items = op.size("batch") * f.split_kv * self.across * self.items_per_head
        dealt = self.dealt(items, select(f.pair_tiles & (self.q_tiles > 1), 2, 1))
        keys = minimum(seq_kv, op.window - 1 + seq_q) if op.window else seq_kv
        read = op.heads * seq_q * op.head_dim + op.kv_heads * keys * (op.head_dim + op.head_dim_v)
        written = op.heads * seq_q * op.head_dim_v * itemsize(op.out_dtype)
        steps, parts = self._steps()
        steps = ceil_div(steps, f.split_kv)
        own = Work(
            steps=steps, step_parts=lift(parts), dram_bytes=op.size("batch") * (read * f.size + written)
        )
        return dealt + own + (self._streaming(items, steps) if self._is_short else Work())

    def _streaming(self, items: Expr, steps: Expr) -> Work:
        f, count = self.f, self.t.target.sm_count
        step_bytes = f.tile_kv * (f.dim_qk + f.dim_v) * f.size
        resident = minimum(ceil_div(items, count), self.t.blocks_per_sm)
        # With a work table and a block for each item, the GPU starts the next one wherever there is room.
        differ = lift(f.op.ragged) & (f.op.size("batch") > 1)
        balanced = f.work_table & f.merges & ~self.persistent
        return Work(
            streamed_bytes=steps * step_bytes,
            last_tiles=select(differ & balanced, minimum(items, count), maximum(items - 1, 0) % count + 1),
            in_flight=resident * f.stages * step_bytes,
            uneven=differ & ~balanced,
            load_batches=select(f.stages == 1, 2, 0),  # K and V each come from memory while nothing else does
        )

    @property
    def _is_short(self) -> bool:
        """Whether the queries are so few that all tiles see about the same keys, as in decoding."""
        return self.arguments.seq_q.hi <= 16

    def _steps(self) -> tuple[Expr, int]:
        """Of a tile and all its slices, in fractions of the size that comes second."""
        f, seq_q, seq_kv = self.f, self.arguments.seq_q, self.arguments.seq_kv
        window, tile_kv, queries = f.op.window, f.tile_kv, f.packing.queries
        blocks = ceil_div(seq_kv, tile_kv)
        if window:
            blocks = minimum(
                blocks, ceil_div(window - 1 + minimum(queries, seq_q), tile_kv) + int(not self._is_short)
            )
        if not f.op.causal or self._is_short:
            return blocks, 1
        # Past the diagonal a tile wastes half its own height, and half a block unless the two line up.
        most, seen = blocks * _STEP_PARTS, minimum(seq_q, seq_kv)
        keys = maximum(seq_kv - seen // 2, 0) * seen // seq_q + minimum(queries, seq_q) // 2
        overhang = select(queries % tile_kv == 0, 0, _STEP_PARTS // 2)
        if window:
            keys, overhang = minimum(keys, window + minimum(queries, seq_q)), 2 * overhang
        mean = minimum(maximum(keys * _STEP_PARTS // tile_kv + overhang, _STEP_PARTS), most)
        # Pairs are equal. Single tiles even out only over many rounds: the last one to start may be the longest.
        count = self.t.target.sm_count
        rounds = minimum(maximum(ceil_div(self.items, count), 1), 16)
        # A persistent block keeps meeting the same tile where the grid is a multiple of a head's tiles.
        stuck = count % maximum(self.q_tiles, 1) == 0
        spread = select(self.persistent & ~f.work_table, select(stuck, 1, minimum(rounds, 3)), rounds)
        return mean + select(f.pair_tiles, 0, maximum(most - mean, 0) // spread), _STEP_PARTS
