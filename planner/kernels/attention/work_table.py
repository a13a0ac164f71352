"""The launch that deals out a batch of uneven sequences, before the main one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tileproof.constraints.expr import Expr, ExprLike, ceil_div, implies, lift, maximum, minimum, select
from tileproof.constraints.rule import Rule, limit
from tileproof.planner.ir.builder import Builder
from tileproof.planner.ir.memory import Address, SharedBuffer
from tileproof.planner.ir.program import WARP, Program
from tileproof.planner.ir.values import Value, choose
from tileproof.planner.kernels.attention.arguments import Arguments, Sequence, clamped
from tileproof.planner.kernels.attention.fields import AttentionFields
from tileproof.planner.tile.cost import Work
from tileproof.planner.tile.fields import known
from tileproof.planner.tile.program import GlobalTensor, TilePart
from tileproof.planner.tile.scans import running

_THREADS = 256
_MOST_SLICES = 64  # a merge reads them one batch after another
_LAST = 2**31 - 1
_SEQUENCE_WORDS = 3
_SUM_BYTES = 2 * 4 * _THREADS // WARP


@dataclass(eq=False)
class WorkTable(TilePart):
    """Each query tile gets one slot. The other `split_kv - 1` for each are pooled, and go by length.

    The launches that read the tables clamp what they find, so that their proofs need nothing from this one.
    """

    f: AttentionFields
    arguments: Arguments

    def __post_init__(self) -> None:
        super().__post_init__()
        f, seq_q, queries = self.f, self.arguments.seq_q, self.f.packing.queries
        batch, self.q_tiles = f.op.size("batch"), ceil_div(seq_q, queries)
        self.batch = lift(batch.lo) if batch.lo == batch.hi else batch  # no shape tells a range of one value
        self.tokens, self.tiles = self.batch * seq_q, self.batch * self.q_tiles
        if f.op.varlen:
            self.tokens = self.arguments.shapes["q"][0]
            self.tiles = minimum(self.tiles, self.tokens // queries + self.batch)
        self.slots = self.tiles * f.split_kv
        self.most_slices = select(f.merges, maximum(f.split_kv, _MOST_SLICES), 1)
        self._room = max(1 << (self.batch.hi - 1).bit_length(), _THREADS)
        self._by_slot, self._by_token = (
            GlobalTensor(
                self.t, name, "i32", (count, lift(4)), "workspace", when=f.work_table, arbitrary=True
            )
            for name, count in (("slots", self.slots), ("owners", self.tokens))
        )

    def rules(self) -> Iterator[Rule]:
        f, varlen = self.f, lift(self.f.op.varlen)
        yield Rule(
            "work_table_use",
            "lowering",
            "`varlen` needs a work table. A work table needs `varlen` or `split_kv`, and no `pair_tiles`.",
            select(f.work_table, (varlen | f.merges) & ~f.pair_tiles, ~varlen),
            definition=True,
        )
        sentence = (
            "The launch that writes the work table keeps three words of each sequence in shared memory."
        )
        nbytes, most = (
            lift(self._room * _SEQUENCE_WORDS * 4 + _SUM_BYTES),
            self.t.target.limits.shared_per_block,
        )
        yield limit("work_table_memory", "lowering", sentence, nbytes, most, "bytes").when(f.work_table)
        sentence = "The work table counts one head's steps over the whole batch, and that fits in 32 bits."
        fits = self.tiles * ceil_div(self.arguments.seq_kv, f.tile_kv) <= _LAST
        yield Rule(
            "work_table_sum", "lowering", sentence, implies(f.work_table & f.merges, fits), definition=True
        )

    def work(self) -> Work:
        """Its loads, and the main launch's of the table, wait for each other: as long as two more launches."""
        return Work(passes=select(self.f.work_table, 3, 0))

    def read(self, slot: Expr) -> tuple[Expr, Expr, tuple[Expr, Expr]]:
        """A slot's sequence, query tile, and slice out of how many."""
        most = {"sequence": self.batch - 1, "q_tile": self.q_tiles - 1, "slice": self.most_slices - 1}
        number, tile, part, count = (
            clamped(self.k, name, self._by_slot.ir[slot, at], end)
            for at, (name, end) in enumerate((most | {"slices": self.most_slices}).items())
        )
        return number, tile, (part, count)

    def owns(self, slot: Expr, token: Expr) -> Expr:
        """No two tiles store to one token, even where bad starts make sequences overlap."""
        inside = token < self.tokens
        return inside & (self.k.index(self.k.read(self._by_token.ir[token, 0], inside), "owner") == slot)

    def slices_of(self, k: Builder, token: Expr) -> tuple[Expr, Expr, Expr]:
        """The first slot of a token's tile, its slices, and the token's place among the tile's queries."""
        owners, queries = k.use(self._by_token.ir), minimum(self.f.packing.queries, self.arguments.seq_q)
        first = clamped(k, "first_slot", owners[token, 0], self.slots)
        count = clamped(
            k, "slices", owners[token, 1], minimum(maximum(self.slots - first, 0), self.most_slices)
        )
        return first, count, clamped(k, "tile_query", owners[token, 2], queries - 1)

    def program(self) -> Program:
        """Every block counts the slots of all the sequences. Then each thread looks up one slot and one token."""
        grid = ceil_div(maximum(self.slots, self.tokens), _THREADS)
        k = Builder("work_table", grid, _THREADS, dependent_launch=self.t.target.has("dependent_launch"))
        for name in self.arguments.inputs:  # their shapes tell the launch its sizes
            self.arguments.use(k, name)
        first_slots, slices, first_tokens = (
            k.shared(name, "i32", self._room) for name in ("first_slots", "slice_counts", "first_tokens")
        )
        slices_of, count = self._share(k), k.registers("count", "i32")
        count[0] = 0
        with self._own_sequences(k) as (_, sequence, tiles):
            count[0] = count[0] + tiles * slices_of(sequence)
        count[0] = _running_sum(k, "slot_sums", count[0])[0]
        with self._own_sequences(k) as (at, sequence, tiles):
            k.write(first_slots[at], count[0])
            k.write(slices[at], own := k.let("own_slices", slices_of(sequence)))
            k.write(first_tokens[at], select(at < self.batch, sequence.q_start, _LAST))
            count[0] = count[0] + tiles * own
        k.barrier()
        index, queries = k.let("index", k.block_x * _THREADS + k.thread), self.f.packing.queries

        def look_up(firsts: SharedBuffer) -> tuple[Sequence, Expr, Expr, Expr]:
            number = self._last_up_to(k, firsts, index)
            sequence = self.arguments.sequence(k, number)
            first = clamped(k, "first_slot", first_slots[number], self.slots)
            own = maximum(clamped(k, "slices", slices[number], self.most_slices), 1)
            return sequence, first, own, k.let("tiles", ceil_div(sequence.queries, queries))

        with k.when(index < self.slots):
            sequence, first, own, tiles = look_up(first_slots)
            within = k.let("within", maximum(index - first, 0))
            entry = (
                sequence.number,
                tiles - 1 - within // own,
                within % own,
                select(within // own < tiles, own, 0),
            )
            _write_entry(k, k.use(self._by_slot.ir)[index, 0], entry)
        with k.when(index < self.tokens):
            sequence, first, own, tiles = look_up(first_tokens)
            query = k.let("query", maximum(index - sequence.q_start, 0))
            real = (sequence.q_start <= index) & (query < sequence.queries)
            slot = select(real, first + (tiles - 1 - query // queries) * own, -1)
            _write_entry(
                k, k.use(self._by_token.ir)[index, 0], (slot, select(real, own, 0), query % queries, 0)
            )
        return k.program()

    @contextmanager
    def _own_sequences(self, k: Builder) -> Iterator[tuple[Expr, Sequence, Expr]]:
        """A thread's run of places in the batch, each with its sequence and its tiles: none, past the end."""
        with k.loop("turn", self._room // _THREADS) as turn:
            at = k.let("at", k.thread * (self._room // _THREADS) + turn)
            sequence = self.arguments.sequence(k, minimum(at, self.batch - 1))
            yield at, sequence, select(at < self.batch, ceil_div(sequence.queries, self.f.packing.queries), 0)

    def _share(self, k: Builder) -> Callable[[Sequence], Expr]:
        """The slices that each tile of a sequence gets. Rounding down keeps their sum within the slots."""
        f, most = self.f, self.arguments.seq_kv
        if not known(f.merges):
            return lambda _: lift(1)

        def steps(sequence: Sequence) -> Expr:
            seen = minimum(most, f.op.window + f.packing.queries) if f.op.window else most
            return ceil_div(minimum(sequence.keys, seen), f.tile_kv)

        work = k.registers("work", "i32")
        work[0] = 0
        with self._own_sequences(k) as (_, sequence, tiles):
            work[0] = work[0] + tiles * steps(sequence)
        total = maximum(k.index(_running_sum(k, "work_sums", work[0])[1], "all_steps"), 1)
        pooled = self.tiles * (f.split_kv - 1)
        return lambda each: minimum(
            1 + steps(each) * pooled // total, maximum(steps(each), 1), self.most_slices
        )

    def _last_up_to(self, k: Builder, firsts: SharedBuffer, index: Expr) -> Expr:
        """By bisection, the last sequence whose first is at most `index`."""
        at = lift(0)
        for bit in reversed(range((self.batch.hi - 1).bit_length())):
            further = k.index(k.read(firsts[at + (1 << bit)]), "first") <= index
            at = k.let("found", at + select(further, 1 << bit, 0))
        return k.let("sequence", minimum(at, self.batch - 1))


def _running_sum(k: Builder, name: str, value: Value) -> tuple[Value, Value]:
    """Over the threads of the block before this one, and over all."""
    sums, in_warp = k.shared(name, "i32", _THREADS // WARP), running(k, "add", value)
    k.write(sums[k.warp], in_warp, k.lane == WARP - 1)
    k.barrier()
    held = k.registers("totals", "i32", 2)
    held[0], held[1] = in_warp - value, 0
    with k.unrolled("other", _THREADS // WARP) as warp:
        part = k.read(sums[warp])
        held[0], held[1] = choose(warp < k.warp, held[0] + part, held[0]), held[1] + part
    return held[0], held[1]


def _write_entry(k: Builder, target: Address, words: tuple[ExprLike, ...]) -> None:
    held = k.registers("entry", "i32", len(words))
    for at, word in enumerate(words):
        held[at] = lift(word)
    k.store(target, held.part())
