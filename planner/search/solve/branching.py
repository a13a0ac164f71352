"""The order in which the search divides schedules. It decides how soon the answer comes, and never what it is."""

from __future__ import annotations

from collections.abc import Iterable

# The work to be done, then who does it, then how the data moves. Each step makes the next one's costs definite.
_PREFIXES = (
    *("tile_", "repack_", "convert_", "split_", "cluster_k"),
    *("instruction", "warp_tile_", "warps", "threads_", "bindings.compute."),
    *("producer_warps", "ping_pong", "defer_store", "consumer_", "registers"),
    *("cluster_", "stages", "load", "swizzle", "store", "box.", "grid_order", "prefetch"),
)


def branching(fields: Iterable[str]) -> list[str]:
    """Those of the fields that decide most of a kernel's time."""
    names = list(fields)
    return list(dict.fromkeys(name for prefix in _PREFIXES for name in names if name.startswith(prefix)))
