"""Which project a config file is for, and the names under which that project looks for it.

This module and `kernels` follow vLLM 0.35 and SGLang 1.0.1. benchmarks/serving_configs.py tests them against
those projects' own launchers and kernels.
"""

import re
from pathlib import Path
from typing import Literal, TypeAlias, get_args

from tileproof.constraints.errors import unknown_name
from tileproof.planner.tools.configs.files import ConfigFile
from tileproof.planner.tools.configs.names import FileName

Project: TypeAlias = Literal["vllm", "sglang"]
TITLES = {"vllm": "vLLM", "sglang": "SGLang"}

# On AMD vLLM has names of its own for some GPUs, in vllm/platforms/rocm.py.
_VLLM_DEVICES = {
    "AMD_Radeon_RX_7900_XTX": "AMD_Radeon_RX7900XTX",
    "AMD_Radeon_RX_9070_XT": "AMD_Radeon_RX9070XT",
    "AMD_Radeon_AI_PRO_R9700": "AMD_Radeon_R9700",
    "Radeon_8060S_Graphics": "AMD_Radeon_8060S",
    "AMD_Instinct_MI300X_VF": "AMD_Instinct_MI300X",
    "AMD_Instinct_MI325X_VF": "AMD_Instinct_MI325X",
}


def read_project(given: str | None) -> Project | None:
    for project in get_args(Project):
        if str(given).strip().lower() == project:
            found: Project = project
            return found
    if given is not None:
        raise unknown_name("project", given, TITLES)
    return None


def project_of(path: Path, config: ConfigFile) -> Project:
    """By the first sign that only one of them leaves. With none, their launches agree."""
    name, folders = FileName.of(path), [part.lower() for part in path.absolute().parent.parts]
    keys = {key for entry in config.entries.values() if isinstance(entry, dict) for key in entry}
    block, dtype = name.setting("block_shape") or "", name.setting("dtype") or ""
    package = next((folder for folder in reversed(folders) if folder in TITLES), None)
    signs: tuple[tuple[object, Project], ...] = (
        (" " in block or name.setting("per_channel_quant") or "channelwise" in dtype, "sglang"),
        (block or "triton_version" in config.document, "vllm"),
        (re.fullmatch(r"triton(_\d+)+", folders[-1]) or package == "sglang", "sglang"),
        (package == "vllm" or "SPLIT_K" in keys, "vllm"),
        (name.is_down or "USE_TMA" in keys or dtype.startswith("int4"), "sglang"),
    )
    return next((project for sign, project in signs if sign), "vllm")


def looked_up(project: Project, name: FileName, device: str) -> str:
    """The file that the project asks for on the GPU that the driver calls `device`."""
    if project == "sglang":
        return name.for_device(device, ", ")
    is_h200 = not name.is_dense and "H200" in device.split("_")
    return name.for_device("NVIDIA_H200" if is_h200 else _VLLM_DEVICES.get(device, device), ",")
