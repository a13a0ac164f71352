"""The operations of one forward pass: plain matmuls that every lowering plans, or the kernels that servers run."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tileproof.constraints.errors import InputError
from tileproof.planner.operations.arguments import make_operation
from tileproof.planner.operations.formulas.contraction import FP8
from tileproof.planner.tools.batch.layers import Heads, Layers, Weight
from tileproof.planner.tools.batch.rows import Row

HALVES = ("f16", "bf16")
SCALE_BLOCK = 128

_DECODED_TOKENS = 16
"""Up to this many new tokens after a cache, servers decode: they leave a latent cache as it is."""
_PAGE_SIZE = 16
_SUMS = {
    None: "sum(x[m,k] * {w}[n,k])",
    "row": "sum(x[m,k] * {w}[n,k]) * x_scales[m] * {w}_scales[n]",
    "block": "sum(x[m,k] * x_scales[m,k//{block}] * {w}[n,k] * {w}_scales[n//{block},k//{block}])",
}
_FOR_SERVERS = "serving=True (--serving) plans"


@dataclass
class ForwardPass:
    layers: Layers
    batch: int
    keys: int | None
    serving: bool
    dtype: str
    """Of the projections, but for those in `wide`."""
    half: str
    wide: tuple[str, ...]
    scales: str
    """How FP8 is scaled: "row" or "block"."""
    activation: str | None
    """Of a gate, if formulas have it."""
    notes: list[str] = field(default_factory=list)

    def rows(self, length: int) -> list[Row]:
        """For `length` new tokens in each sequence."""
        keys = self.keys or length
        decodes = length <= _DECODED_TOKENS and length < keys
        rows = [row for heads in self._heads() for row in self._attention(heads, length, keys, decodes)]
        is_latent = any(heads.kv_rank for heads in self.layers.attention)
        for weight in self.layers.weights:
            if is_latent and weight.name == "kv_b_proj":  # which expands the whole cache, or else nothing
                rows += [] if decodes else [self._projection(weight, self.batch * keys)]
            else:
                only_last = self.serving and weight.name == "lm_head" and self._is_causal and not decodes
                rows.append(self._projection(weight, self.batch * (1 if only_last else length)))
        return [replace(row, tokens=length) for row in rows]

    @property
    def _is_causal(self) -> bool:
        return all(heads.causal for heads in self.layers.attention)

    def _heads(self) -> list[Heads]:
        times: Counter[Heads] = Counter()
        for heads in self.layers.attention:
            window = heads.window if self.serving and heads.causal else 0
            if window != heads.window:
                hint = f"; {_FOR_SERVERS} the windows" * heads.causal
                self.notes.append(f"sliding windows are planned as full attention{hint}")
            times[heads._replace(times=0, window=window)] += heads.times
        return [heads._replace(times=count) for heads, count in times.items()]

    def _attention(self, heads: Heads, length: int, keys: int, decodes: bool) -> Iterator[Row]:
        absorbs = bool(heads.kv_rank) and decodes
        sizes = {"kv_heads": heads.kv_heads, "head_dim": heads.dim, "head_dim_v": heads.dim_v}
        latent = {"kv_heads": 1, "head_dim": heads.kv_rank + heads.rope_dim, "head_dim_v": heads.kv_rank}
        is_paged = self.serving and length < keys and (absorbs or not heads.kv_rank)
        arguments = {
            "batch": self.batch,
            "heads": heads.heads,
            "seq_q": length,
            "seq_kv": keys,
            "causal": heads.causal,
            "dtype": self.half,
            "window": heads.window or None,
            "page_size": _PAGE_SIZE if is_paged else None,
            **(latent | {"scale": heads.dim**-0.5} if absorbs else sizes),
        }
        yield _row("attention", heads.times, "attention", arguments)
        if absorbs:  # kv_b_proj's halves move to the queries and to the result, so all heads read one latent
            both = {"batch": heads.heads, "m": self.batch * length, "dtype": self.half, "b_layout": "nk"}
            into, out_of = (heads.kv_rank, heads.dim - heads.rope_dim), (heads.dim_v, heads.kv_rank)
            for name, (n, k) in (("q_absorb", into), ("v_absorb", out_of)):
                yield _row(name, heads.times, "matmul", {**both, "n": n, "k": k})

    def _projection(self, weight: Weight, tokens: int) -> Row:
        dtype = self.half if weight.name in self.wide else self.dtype
        routed = tokens * self.layers.chosen if weight.experts else tokens
        groups = min(weight.experts, routed)
        if self.serving and dtype in (*HALVES, *FP8):
            if served := self._served(weight, routed, groups, dtype):
                return served
        elif self.serving:
            self.notes.append(f"in {dtype}, gates and experts are planned as plain matmuls")
        else:
            if groups:
                self.notes.append(f"experts are planned as batched matmuls; {_FOR_SERVERS} grouped ones")
            if dtype in FP8:
                self.notes.append(f"FP8 is planned without its scales; {_FOR_SERVERS} them")
        shape = {"m": -(-routed // (groups or 1)), "n": weight.n, "k": weight.k, "dtype": dtype}
        if dtype.startswith("mx"):  # which has no batch, so each expert is a launch
            return _row(weight.name, weight.times * (groups or 1), "scaled_matmul", shape)
        plain = {**shape, "batch": groups or None, "b_layout": weight.layout}
        return _row(weight.name, weight.times, "matmul", plain)

    def _served(self, weight: Weight, rows: int, groups: int, dtype: str) -> Row | None:
        """None where a server's kernel is a plain matmul."""
        scales = self.scales if dtype in FP8 else None
        types = {"dtype": dtype, "out_dtype": self.half}
        if groups:  # only those that get a token, since the others' weights are never read
            shape = {"groups": groups, "m": rows, "n": weight.n, "k": weight.k, "scales": scales}
            return _row(weight.name, weight.times, "grouped_matmul", shape | types)
        is_gated = weight.name.endswith("gate_up_proj")
        if is_gated and self.activation is None:
            self.notes.append("the activation of the gate was not understood, so it is left out")
            is_gated = False
        if not is_gated and scales is None:
            return None
        names = ("gate", "up") if is_gated else ("w",)
        first, *others = (_SUMS[scales].format(w=name, block=SCALE_BLOCK) for name in names)
        value = f"{self.activation}({first}) * {others[0]}" if is_gated else first
        sizes = {"m": rows, "n": weight.n // len(names), "k": weight.k}
        tensors = {f"{name}_scales": "f32" for name in ("x", *names) if scales}
        arguments = {"formula": f"out[m,n] = {value}", "sizes": sizes, "dtypes": tensors, **types}
        title = f"{f'{self.activation}-gated ' * is_gated}matmul {'x'.join(map(str, sizes.values()))} {dtype}"
        row = _row(weight.name, weight.times, "compute", arguments)
        return replace(row, title=f"{title}, {scales} scales" if scales else title)


def _row(name: str, count: int, kind: str, arguments: Mapping[str, Any]) -> Row:
    try:
        return Row(make_operation(kind, arguments), name, count=count)
    except InputError as error:
        return Row(None, name, count=count, error=str(error))
