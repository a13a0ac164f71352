"""Brings stored plans of older formats up to date.

`MIGRATIONS[n]` turns a document of version n into one of version n + 1. Raise `FORMAT_VERSION` and add one
whenever a key, a target's record or a lowering's schedule fields change. The documents are not yet validated.
"""

from collections.abc import Callable
from typing import Any

_Document = dict[str, Any]


def _from_1(document: _Document) -> _Document:
    arguments, schedule = document.get("op"), document.get("schedule")
    if not isinstance(arguments, dict) or not isinstance(schedule, dict):
        return document
    if arguments.get("kind") == "matmul" and arguments.get("dtype") in ("e4m3", "e5m2"):
        arguments = {**arguments, "fast_accumulation": True}
    if "vector_scales" in schedule and type(schedule.get("warps")) is int:
        # The scaled matmul had a generator of its own, without these choices.
        schedule = {
            **dict.fromkeys(("cluster_m", "cluster_n", "threads_y"), 1),
            **dict.fromkeys(("repack_a", "repack_b", "padding", "reuse_shared"), 0),
            "store": "direct",
            "grid_order": "flat",
            "threads_x": 32 * schedule["warps"],
            "bindings": {
                stage: {"x": "auto", "y": "auto"} for stage in ("load_a", "load_b", "compute", "store")
            },
            **schedule,
        }
    if document.get("lowering") == "hardware":  # it now has the same choices on every GPU
        if "tile_q" in schedule:
            added = dict.fromkeys(("padding", "pair_tiles", "overlap", "ping_pong"), 0)
            added |= {"vector": 1, "vector_out": 1, "store_swizzle": 128}
        else:
            added = {"repack_a": 0, "repack_b": 0, "vector_c": 1, "group_m": 1}
        if "stage_scales" in schedule:
            added |= {"vector_a": 2, "vector_b": 2, "vector_scales": 1}
        loads = {"load": "sync"} if "tile_q" in schedule else {}
        schedule = {**added, **loads, "store": "direct", "reuse_shared": 0, "grid_order": "flat", **schedule}
    return {**document, "op": arguments, "schedule": schedule}


def _from_2(document: _Document) -> _Document:
    arguments, schedule = document.get("op"), document.get("schedule")
    if not isinstance(arguments, dict) or not isinstance(schedule, dict):
        return document
    if arguments.get("kind") == "attention" and document.get("lowering") in ("cuda", "hardware"):
        added = {"tile_heads": 1, "split_kv": 1, "work_table": 0}
        if "warp_tile_q" in schedule:  # on NVIDIA
            added |= {"split_v": 1, "dim_unit": 16}
        schedule = added | schedule
    if "tile_m" in schedule and "threads_x" in schedule:  # a product on NVIDIA
        schedule = {"ping_pong": 0, "defer_store": 0, "prefetch": "none", "cluster_k": 1, **schedule}
    if "vector_scales" in schedule and "threads_x" in schedule:  # a scaled matmul on NVIDIA
        schedule = {"convert_a": "shared", "convert_b": "shared", **schedule}
    return {**document, "schedule": schedule}


MIGRATIONS: dict[int, Callable[[_Document], _Document]] = {1: _from_1, 2: _from_2}
