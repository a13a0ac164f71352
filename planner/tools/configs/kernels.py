"""The kernel that a config file tunes, and how vLLM or SGLang launches it for one entry."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Literal

from tileproof.constraints.errors import InputError, unknown_name
from tileproof.constraints.formulation import Formulation
from tileproof.planner.backends.triton.dialect import DEFAULT_WARPS, backend, default_stages
from tileproof.planner.backends.triton.matmul import matmul_model
from tileproof.planner.backends.triton.matmul_memory import Quantisation, Style
from tileproof.planner.backends.triton.releases import Release
from tileproof.planner.operations import Matmul
from tileproof.planner.tools.configs.files import is_batch_size
from tileproof.planner.tools.configs.keywords import KEYS, triton_options
from tileproof.planner.tools.configs.names import FileName
from tileproof.planner.tools.configs.projects import Project
from tileproof.planner.tools.triton.judge import Judgement, judge
from tileproof.targets.dtypes import canonical_dtype
from tileproof.targets.target import Target

# By the `dtype=` of a file's name: the type that is multiplied, and what else the loop does.
_KINDS: Mapping[str, tuple[str, Quantisation]] = {
    "fp8_w8a8": ("e4m3", "none"),
    "int8_w8a8": ("i8", "none"),
    "fp8_w8a16": ("bf16", "w8"),
    "int8_w8a16": ("bf16", "w8"),
    "int4_w4a16": ("bf16", "w4"),
}
_PLAIN_TYPES = ("f32", "f16", "bf16", "e4m3", "e5m2", "i8")
# vLLM fills in the N and K that an entry for narrow weights leaves out, with 32 or 64.
_CHOSEN_AT_RUN_TIME = 64
# Sizes are arguments of these kernels, so only whether 16 divides them changes the buffers.
_ANY_SIZE = 16384


def read_kind(dtype: str | None) -> tuple[str, Quantisation]:
    """With no type in its name, a file is for 16-bit floats."""
    text = (dtype or "bf16").strip().lower()
    for name, kind in _KINDS.items():
        if text == name or text.startswith(f"{name}_"):
            return kind
    try:
        plain = canonical_dtype(text)
    except InputError:
        plain = text
    if plain not in _PLAIN_TYPES:
        raise unknown_name("type", dtype, [*_KINDS, "bf16", "float16", "float32"])
    return plain, "none"


@dataclass(frozen=True)
class TunedKernel:
    project: Project
    family: Literal["experts", "down", "dense", "channelwise"]
    """A mixture of experts, its second file for the down projection, or a linear layer by how it is scaled."""
    target: Target
    release: Release
    dtype: str
    quantisation: Quantisation
    scale_block: tuple[int, int] | None
    """The N and K that share a scale."""
    ragged: tuple[int, int]
    """What N and K leave over a multiple of 16."""

    @classmethod
    def of(
        cls, name: FileName, project: Project, target: Target, release: Release, dtype: str | None
    ) -> TunedKernel:
        backend(target)
        operand, quantisation = read_kind(dtype)
        if operand == "f32" and target.vendor == "nvidia":
            operand = "tf32"  # as `tl.dot` has it by default
        block = name.scale_block if operand in ("e4m3", "e5m2", "i8") else None
        n, k = ((name.number(size) or 0) % 16 if name.is_dense else 0 for size in "NK")
        kernel = cls(
            project, "experts", target, release, operand, "block" if block else quantisation, block, (n, k)
        )
        if name.is_dense:
            return replace(
                kernel, family="channelwise" if "channelwise" in (name.setting("dtype") or "") else "dense"
            )
        return replace(kernel, family="down") if name.is_down else kernel

    @property
    def _has_experts(self) -> bool:
        return self.family in ("experts", "down")

    @property
    def _is_sglang_fp8_layer(self) -> bool:
        return (self.project, self.family, self.dtype) == ("sglang", "dense", "e4m3")

    def why_unused(self, entry: Any) -> str:
        """Why the entry launches no kernel, if so."""
        if self.family == "channelwise" and entry is None:
            return "CUTLASS runs this size"
        if (self.project, self.family) == ("vllm", "down") and isinstance(entry, dict) and self.scale_block:
            has_tma = entry.get("USE_TMA") and backend(self.target) in ("wgmma", "tcgen05")
            return "" if has_tma else "without TMA the main file's entry runs"
        return ""

    def unloadable_keys(self, document: Mapping[str, Any]) -> list[str]:
        dropped = ("triton_version",) if self.project == "vllm" and self._has_experts else ()
        return [key for key in document if not is_batch_size(key) and key not in dropped]

    def _chooses_sizes(self, entry: Mapping[str, Any]) -> bool:
        stated = {"BLOCK_SIZE_N", "BLOCK_SIZE_K"} <= entry.keys()
        return self.project == "vllm" and self.quantisation in ("w8", "w4") and not stated

    def _takes_hopper_kernel(self, entry: Mapping[str, Any]) -> bool:
        asked = bool(entry.get("SWAP_AB")) or entry.get("SPLIT_K", 1) != 1
        return self._is_sglang_fp8_layer and self.target.arch == "sm_90" and asked

    def missing_keys(self, entry: Mapping[str, Any]) -> list[str]:
        needed = ["BLOCK_SIZE_M", *(() if self._chooses_sizes(entry) else ("BLOCK_SIZE_N", "BLOCK_SIZE_K"))]
        needed += ["num_warps", "num_stages"] if self.family == "channelwise" else ["GROUP_SIZE_M"]
        if self.project == "vllm" and (self.quantisation == "w4" or self._chooses_sizes(entry)):
            needed.append("SPLIT_K")
        return [key for key in needed if key not in entry]

    def refused_keys(self, entry: Mapping[str, Any]) -> list[str]:
        if self.family == "channelwise":  # which picks out what it needs
            return []
        known = {*KEYS.values(), "GROUP_SIZE_M", *triton_options(self.target)}
        if self._has_experts and self.project == "vllm":
            known |= {"SPLIT_K"} if self.quantisation == "w4" else {"SPLIT_K", "USE_TMA"}
        elif self._has_experts:
            known.add("USE_TMA")
        elif self._takes_hopper_kernel(entry):
            known |= {"SWAP_AB", "SPLIT_K"} if entry.get("SPLIT_K", 1).bit_count() == 1 else {"SWAP_AB"}
        refused = [key for key in entry if key not in known]
        has_clusters = self.target.has("cluster")
        return refused if has_clusters or entry.get("num_ctas") in (1, None) else [*refused, "num_ctas"]

    def unmodelled_keys(self, entry: Mapping[str, Any]) -> list[str]:
        """Those that change what fits in ways that the rules do not follow."""
        usual = {"num_ctas": (1,), "maxnreg": (), "matrix_instr_nonkdim": (0, 16, 32), "kpack": (1, 2)}
        if self.family == "channelwise":
            return []
        return [key for key, values in usual.items() if entry.get(key) not in (None, *values)]

    def schedule(self, entry: Any) -> dict[str, int]:
        """The fields as they are launched. Block sizes may be missing."""
        if not isinstance(entry, dict):
            raise InputError(f"an entry is an object of launch keywords, not {repr(entry)[:40]}")
        for key in (*KEYS.values(), "GROUP_SIZE_M", "SPLIT_K"):
            value = entry.get(key, 1)
            if type(value) is not int or value < (0 if key == "num_stages" else 1):
                raise InputError(f"{key} must be a positive whole number, not {repr(value)[:40]}")
        found = {"warps": DEFAULT_WARPS, "stages": default_stages(self.target)}
        # No stages, as older files for AMD have, is one stage.
        found |= {field: max(entry[key], 1) for field, key in KEYS.items() if key in entry}
        if self._chooses_sizes(entry):
            found |= dict.fromkeys(("tile_n", "tile_k"), _CHOSEN_AT_RUN_TIME)
        if "tile_k" in found:
            found["tile_k"] = self.launched_depth(found["tile_k"])
        if self._is_sglang_fp8_layer and self.target.arch == "gfx1250":
            found["stages"] = 1
        return found

    def launched_depth(self, depth: int) -> int:
        """vLLM's experts cut K down to the scale block. SGLang's layers raise one that does not suit it."""
        if self.scale_block is None:
            return depth
        if self.project == "vllm" and self._has_experts:
            return min(depth, *self.scale_block)
        block = self.scale_block[1]
        if self._is_sglang_fp8_layer and (self.target.vendor == "amd" or block % depth):
            return max(depth, block)
        return depth

    def model(self, entry: Mapping[str, Any]) -> Formulation:
        """Of the kernel that the entry's other keys select."""
        is_fp8, kind = self.dtype == "e4m3", backend(self.target)
        side = entry.get("matrix_instr_nonkdim")
        style = Style(self.quantisation, instruction_side=int(side) if side in (16, 32) else 0)
        out = "f32" if self.dtype in ("f32", "tf32") else "bf16"
        if (self.project, self.quantisation) == ("vllm", "w8") and "SPLIT_K" not in entry:
            style = replace(style, quantisation="w8 channel")  # its kernel for groups would not launch
        if self._has_experts:
            if self.project == "vllm":
                can = is_fp8 and self.scale_block is not None and kind in ("wgmma", "tcgen05")
                by_tma = can and entry.get("USE_TMA", True)
            else:
                by_tma = entry.get("USE_TMA") and self.quantisation != "w4"
            described = (("a", "b") if self.family == "down" else ("b",)) if by_tma else ()
            style = replace(
                style, described=described, swaps="few rows" if is_fp8 and kind == "wgmma" else "never"
            )
        elif self._takes_hopper_kernel(entry):
            style = replace(style, swaps="always" if entry.get("SWAP_AB") else "never")
            out = "f32" if entry.get("SPLIT_K", 1) > 1 else out
        return _model(self, out, style)


@lru_cache(maxsize=512)
def _model(kernel: TunedKernel, out: str, style: Style) -> Formulation:
    n, k = (_ANY_SIZE + rest for rest in kernel.ragged)
    op = Matmul(m=_ANY_SIZE, n=n, k=k, dtype=kernel.dtype, out_dtype=out, b_layout="nk")
    return _shared_model(op, kernel.target, kernel.release, style)


_shared_model = lru_cache(maxsize=256)(matmul_model)


@lru_cache(maxsize=2**14)
def verdict(model: Formulation, schedule: tuple[tuple[str, int], ...]) -> Judgement:
    return judge(model, dict(schedule))
