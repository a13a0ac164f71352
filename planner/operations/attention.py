"""Scaled dot-product attention."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import model_validator

from tileproof.constraints.errors import InputError
from tileproof.constraints.expr import Expr, integer, lift, maximum, minimum
from tileproof.planner.operations import sequences
from tileproof.planner.operations.accuracy import sum_error
from tileproof.planner.operations.base import Operation, TensorSpec, Tiled
from tileproof.planner.operations.float64 import Array, Float64, Piece, roundoff
from tileproof.planner.operations.inputs import Distribution, random_array
from tileproof.planner.operations.values import MAX_ELEMENTS, MAX_MULTIPLY_ADDS, Size, Whole, types
from tileproof.targets.dtypes import bits

MAX_TOKENS = 2**28
"""Of a packed batch, and of one sequence in pages. It is also the most pages that a cache may have."""
_OPTIONS = ("window", "softcap", "sinks", "lse", "varlen", "page_size")


class Attention(Operation):
    """softmax(scale * q @ k.T) @ v on (batch, heads, seq, dim) arrays. A causal mask aligns to the last key."""

    size_names = ("batch", "heads", "seq_q", "seq_kv", "head_dim", "kv_heads", "head_dim_v")
    kind: Literal["attention"] = "attention"
    batch: Size
    heads: Whole
    seq_q: Size
    seq_kv: Size
    head_dim: Whole
    dtype: Annotated[str, types("f16", "bf16", "e4m3", "e5m2")]
    causal: bool = False
    kv_heads: Whole = 0
    head_dim_v: Whole = 0
    out_dtype: Annotated[str, types("f32", "f16", "bf16")] = ""
    scale: float = 0.0
    """Left out, it is 1 / sqrt(head_dim)."""
    window: Whole | None = None
    """A causal query sees only this many keys, which end at its own."""
    softcap: float | None = None
    """A scaled score becomes softcap * tanh(score / softcap)."""
    sinks: bool = False
    """Each head has a logit that joins the softmax and has no value."""
    lse: bool = False
    """The log of each row's sum of exponentials is a second output."""
    varlen: bool = False
    """Sequences lie end to end, as (tokens, heads, dim), and `seq_q` and `seq_kv` are the longest."""
    page_size: Whole | None = None
    """Keys and values lie in pages of so many, as (pages, page_size, kv_heads, dim)."""

    def __init__(self, **given: Any) -> None:
        super().__init__(**{name: value for name, value in given.items() if value is not None})

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if "scale" in self.model_fields_set and not 2.0**-64 <= self.scale <= 2.0**64:
            raise InputError(
                f"scale must be a positive finite number from 2^-64 to 2^64, so that scaled scores stay within f32, "
                f"not {self.scale}"
            )
        if self.softcap is not None and not 2.0**-20 <= self.softcap <= 2.0**20:
            raise InputError(f"softcap must be from 2^-20 to 2^20, or None for no cap, not {self.softcap}")
        if self.window and not self.causal:
            raise InputError("a window ends at the query's own key, so it needs causal=True")
        self._default("kv_heads", self.heads)
        self._default("head_dim_v", self.head_dim)
        self._default("out_dtype", self.dtype if self.dtype in ("f16", "bf16") else "bf16")
        self._default("scale", self.head_dim**-0.5)
        if self.heads % self.kv_heads:
            raise InputError(f"heads={self.heads} must be a multiple of kv_heads={self.kv_heads}")
        batch, heads, seq_q, seq_kv = (self.size(name) for name in self.size_names[:4])
        dim = lift(max(self.head_dim, self.head_dim_v))
        self._bound(MAX_ELEMENTS, "the size of q", batch, heads, seq_q, dim)
        self._bound(MAX_ELEMENTS, "the size of k", batch, lift(self.kv_heads), seq_kv, dim)
        self._bound(
            MAX_MULTIPLY_ADDS, "batch * heads * seq_q * seq_kv * dim", batch, heads, seq_q, seq_kv, dim
        )
        if self.ragged:
            self._bound(MAX_TOKENS, "batch * seq_q", batch, seq_q)
            self._bound(MAX_TOKENS, "seq_kv", seq_kv)
            self._bound(2**20, "page_size", lift(self.page_size or 1))
        return self

    @property
    def options(self) -> tuple[str, ...]:
        """Those that are set, of the ones that not every lowering has."""
        return tuple(name for name in _OPTIONS if getattr(self, name))

    @property
    def ragged(self) -> bool:
        """Whether lengths are data, which the GPU reads."""
        return self.varlen or self.page_size is not None

    @property
    def open_sizes(self) -> dict[str, int]:
        batch, seq_q, seq_kv = (self.size(name).lo for name in ("batch", "seq_q", "seq_kv"))
        found = {"q_tokens": sequences.usual_total(batch, seq_q)} if self.varlen else {}
        if self.page_size:
            width = -(-seq_kv // self.page_size)
            used = sequences.usual_total(batch, seq_kv) // self.page_size + batch
            return found | {"pages": min(used, batch * width) + 1, "table_width": width}
        return found | ({"kv_tokens": sequences.usual_total(batch, seq_kv)} if self.varlen else {})

    @property
    def tensors(self) -> dict[str, TensorSpec]:
        batch, heads, seq_q, seq_kv, dim, kv_heads, dim_v = self.sizes.values()
        queries, keys = [batch, heads, seq_q], [batch, kv_heads, seq_kv]
        tables = {}
        if self.varlen:  # a batch may be padded, as for a captured graph
            queries = [integer("q_tokens", 1, min(max(2 * batch.hi * seq_q.hi, 2**16), MAX_TOKENS)), heads]
            tables["q_starts"] = [batch + 1]
        if self.page_size:
            keys = [integer("pages", 1, MAX_TOKENS), lift(self.page_size), kv_heads]
            width = integer("table_width", 1, -(-MAX_TOKENS // self.page_size))
            tables |= {"page_table": [batch, width], "kv_lengths": [batch]}
        elif self.varlen:
            keys = [integer("kv_tokens", 1, MAX_TOKENS), kv_heads]
            tables["kv_starts"] = [batch + 1]
        found = [
            TensorSpec.dense("q", self.dtype, *queries, dim),
            TensorSpec.dense("k", self.dtype, *keys, dim),
            TensorSpec.dense("v", self.dtype, *keys, dim_v),
            *[TensorSpec.dense("sinks", "f32", heads)] * self.sinks,
            *(TensorSpec.dense(name, "i32", *shape) for name, shape in tables.items()),
            TensorSpec.dense("out", self.out_dtype, *queries, dim_v, role="output"),
            *[TensorSpec.dense("lse", "f32", *queries, role="output")] * self.lse,
        ]
        return {item.name: item for item in found}

    @property
    def flops(self) -> Expr:
        """Where lengths are data, at the longest."""
        batch, heads, seq_q, seq_kv, dim, _, dim_v = self.sizes.values()

        def causal(keys: Expr) -> Expr:
            rows = minimum(seq_q, keys)
            return rows * maximum(keys - seq_q, 0) + rows * (rows + 1) // 2

        scores = causal(seq_kv) if self.causal else seq_q * seq_kv
        if self.window:
            scores = maximum(scores - causal(maximum(seq_kv - self.window, 0)), 1)
        return 2 * batch * heads * scores * (dim + dim_v)

    @property
    def tiled(self) -> Tiled:
        extents = self.size("seq_q"), self.size("seq_kv")
        return Tiled("Scores of one head", ("q", "kv"), extents, self.dtype, causal=self.causal)

    @property
    def shortcut(self) -> str:
        return f"attention in {self.dtype}" * (bits(self.dtype) == 8)

    def draw(
        self, tensor: TensorSpec, shape: tuple[int, ...], rng: np.random.Generator, distribution: Distribution
    ) -> Array:
        if tensor.name == "sinks":
            return random_array(rng, shape, "f32", "shifted", 3.0)
        if tensor.name not in ("q", "k"):  # the weights are positive, so v decides whether the sums cancel
            return super().draw(tensor, shape, rng, distribution)
        deviation = math.sqrt(1.5 / (self.scale * math.sqrt(self.head_dim)))  # scores that move the row max
        return random_array(rng, shape, self.dtype, "normal", min(max(deviation, 0.01), 50))

    def random_inputs(
        self,
        seed: int = 0,
        distribution: Distribution = "normal",
        tensors: Mapping[str, TensorSpec] | None = None,
    ) -> dict[str, Array]:
        """Lengths are uneven and pages shuffled. What is unused is NaN in a cache, and wild in a table."""
        inputs, rng = super().random_inputs(seed, distribution, tensors), np.random.default_rng(seed)
        batch, seq_q, seq_kv = (self.size(name).lo for name in ("batch", "seq_q", "seq_kv"))
        if self.varlen:
            inputs["q_starts"] = sequences.starts(sequences.random_lengths(rng, batch, seq_q))
        if self.page_size:
            sequences.deal_pages(rng, inputs, sequences.random_lengths(rng, batch, seq_kv))
        elif self.varlen:
            inputs["kv_starts"] = sequences.starts(sequences.random_lengths(rng, batch, seq_kv))
        return inputs

    def reference(self, *inputs: Any, **named: Any) -> Any:
        """A token that belongs to no sequence gives what one that sees no key does."""
        longest = ("seq_q",) * self.varlen + ("seq_kv",) * self.ragged  # no shape tells these
        op = self.at({name: self.size(name).hi for name in longest})
        return Operation.reference(op, *inputs, **named)

    def expected(
        self, f64: Float64, inputs: Mapping[str, Array], output: str, piece: Piece
    ) -> tuple[Any, Any]:
        batch, lse = sequences.Batch(inputs, self.size("seq_q").hi), output == "lse"
        sequence, head, query = batch.rows_of(piece, whole_rows=not lse)
        shape = (len(head), 1 if lse else len(piece[2]))
        values, errors = f64.array(np.full(shape, -math.inf if lse else 0.0)), f64.array(np.zeros(shape))
        kv_head = head // (self.heads // self.kv_heads)
        for rows in sequences.groups(sequence * self.kv_heads + kv_head, sequence >= 0):
            number, shared = int(sequence[rows[0]]), int(kv_head[rows[0]])
            k, v = batch.cache(number, shared)
            ends = np.full(len(rows), len(k))
            if self.causal:
                ends = (query[rows] + 1 + len(k) - batch.queries[number]).clip(0)
            begins = (ends - self.window).clip(0) if self.window else 0 * ends
            seen = slice(begins.min(), ends.max())
            q = batch.q(number, head[rows], query[rows])
            sinks = inputs["sinks"][head[rows]] if self.sinks else np.full(len(rows), -math.inf)
            given = (q, k[seen], begins - seen.start, ends - seen.start, sinks)
            weights, log_sum, log_error = self._softmax(f64, *map(f64.array, given))
            found = (log_sum, log_error) if lse else self._mixed(f64, weights, v[seen][:, piece[2]])
            values[rows], errors[rows] = found
        shaped = tuple(map(len, piece))
        return values.reshape(shaped), errors.reshape(shaped)

    def _softmax(self, f64: Float64, q: Any, k: Any, begins: Any, ends: Any, sinks: Any) -> tuple[Any, ...]:
        """The weights, the log of their sum before they were divided by it, and that one's error."""
        xp, keys = f64.xp, f64.array(np.arange(len(k)))[None, :]
        scores = q @ k.T * self.scale
        if self.softcap:
            scores = xp.tanh(scores / self.softcap) * self.softcap
        scores = xp.where((keys >= begins[:, None]) & (keys < ends[:, None]), scores, -math.inf)
        logits = xp.concatenate([scores, sinks[:, None]], 1)
        row_max = xp.amax(logits, 1)[:, None].clip(-1e300, None)
        weights = xp.exp(logits - row_max)
        row_sum = weights.sum(1)[:, None]
        weights = weights[:, :-1] / row_sum.clip(1, None)  # a row that sees no key stays zero
        log_sum = xp.where(row_sum == 0, -math.inf, row_max + xp.log(row_sum.clip(1, None)))
        terms = xp.sqrt((weights @ (k * k) * q * q).sum(1))[:, None] * self.scale
        size = 1 + terms + xp.where(row_sum > 0, abs(row_max), 0.0) + min(self.softcap or 0, 256) / 8
        return weights, log_sum, size * 2.0**-19

    def _mixed(self, f64: Float64, weights: Any, v: Array) -> tuple[Any, Any]:
        """The weights are rounded to the operands' type before they multiply v."""
        values, keys = f64.array(v), max(len(v), 1)
        rounding, error = roundoff(self.dtype), sum_error(self.dtype, "f32", keys, promoted=False)
        spread = f64.xp.sqrt((weights * weights) @ (values * values)) * (rounding + error.spread)
        return weights @ values, spread + abs(values.sum(0) / keys)[None, :] * (rounding**2 + error.drift)

    def __str__(self) -> str:
        shape = f"{self.batch}x{self.heads}x{self.seq_q}x{self.seq_kv}x{self.head_dim}"
        options = (n if (value := getattr(self, n)) is True else f"{n}={value:g}" for n in self.options)
        return ", ".join([f"{'causal ' if self.causal else ''}attention {shape} {self.dtype}", *options])
