"""What one GPU runs of a model in a forward pass, whichever way the model was read."""

from dataclasses import dataclass
from typing import NamedTuple

from tileproof.constraints.errors import InputError


class Weight(NamedTuple):
    name: str
    n: int
    k: int
    times: int
    experts: int = 0
    """How many there are of it in each layer, if it is an expert's."""
    layout: str = "nk"


class Heads(NamedTuple):
    """The attention layers of one shape."""

    heads: int
    kv_heads: int
    dim: int
    dim_v: int
    causal: bool
    times: int
    kv_rank: int = 0
    """Of latent attention, whose cache holds this and `rope_dim` for each token, and no heads."""
    rope_dim: int = 0
    window: int = 0


@dataclass(frozen=True)
class Layers:
    attention: tuple[Heads, ...]
    weights: tuple[Weight, ...]
    chosen: int
    """How many experts a token goes to."""
    notes: tuple[str, ...]


def split(size: int, what: str, ways: int) -> int:
    if size % ways:
        raise InputError(f"the model's {size:,} {what} do not split over tensor_parallel={ways} GPUs")
    return size // ways


def split_kv_heads(kv_heads: int, ways: int) -> int:
    """With fewer heads than GPUs, each GPU has a copy of one."""
    return 1 if ways % kv_heads == 0 else split(kv_heads, "key and value heads", ways)


def listed(names: list[str], most: int = 12) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(name[:60] for name in names[:most]) + more
