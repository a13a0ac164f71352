"""What a file's name says: `E=8,N=512,device_name=NVIDIA_L40S,dtype=fp8_w8a8,block_shape=[128,128].json`."""

import os
import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from tileproof import targets
from tileproof.constraints.errors import InputError
from tileproof.targets import architecture_of, get_target
from tileproof.targets.target import Target

_SETTING = re.compile(r"(\w+)\s*=\s*(\[[^\]]*\]|[^,]*)")
# SGLang's second file for the down projection, and what browsers and file managers add to a copy.
_ENDING = re.compile(r"(_down)?( \(\d+\)| copy| - copy)?(\.json)?$", re.IGNORECASE)

UNNAMED_AMD_GPU = "AMD_Radeon_Graphics"
"""What ROCm calls any GPU whose name it lacks. Of the GPUs that such files are shipped for, gfx942 has least LDS."""


@dataclass(frozen=True)
class FileName:
    stem: str
    ending: str

    @classmethod
    def of(cls, path: Path) -> "FileName":
        stem = _ENDING.sub("", path.name, count=1)
        return cls(stem, path.name[len(stem) :])

    def setting(self, key: str) -> str | None:
        found = (value.strip() for name, value in _SETTING.findall(self.stem) if name.lower() == key.lower())
        return next(found, None) or None

    def number(self, key: str) -> int | None:
        text = self.setting(key) or ""
        return int(text) if text.isdecimal() else None

    @property
    def scale_block(self) -> tuple[int, int] | None:
        """The N and K of the blocks that share a scale."""
        sides = [int(side) for side in re.findall(r"\d{1,9}", self.setting("block_shape") or "")]
        return (sides[0], sides[-1]) if sides and all(sides) else None

    @property
    def is_dense(self) -> bool:
        """Whether it is for a linear layer, and not for a mixture of experts."""
        return self.number("K") is not None

    @property
    def is_down(self) -> bool:
        return self.ending.lower().startswith("_down")

    @property
    def is_for_another_kernel(self) -> bool:
        """Both projects tune more than matmuls in Triton, under names of the same form."""
        sizes = {key.lower() for key, _ in _SETTING.findall(self.stem)} - {
            "device_name",
            "dtype",
            "block_shape",
        }
        is_matmul = not sizes or sizes <= {"e", "k"} or self.number("N") is not None
        return not is_matmul or self.setting("backend") is not None or self.setting("dtype") == "bf16_fp32"

    def for_device(self, device: str, block_separator: str) -> str:
        """The name as a project spells it, without the mark of a copy."""
        stem = self.stem if "device_name" in self.stem.lower() else f"{self.stem},device_name="
        stem = re.sub(r"(?i)device_name\s*=[^,]*", lambda _: f"device_name={device}", stem, count=1)
        stem = re.sub(r"(?<=block_shape=\[)(\d+),\s*", lambda found: found[1] + block_separator, stem)
        return f"{stem}{'_down' * self.is_down}.json"


@lru_cache(maxsize=256)
def target_of_device(device: str) -> Target | None:
    """The GPU, or else its architecture, which has the same limits. A file's name never names a TOML file."""
    if device == UNNAMED_AMD_GPU:
        return get_target("mi300x")
    if (arch := architecture_of(device)) is None:
        return None
    try:
        return get_target(device)
    except InputError:
        return get_target(arch)


def read_target(given: str | os.PathLike[str] | Target) -> Target:
    """As `get_target`, but it also takes the GPUs of which only the architecture is known."""
    try:
        return get_target(given)
    except InputError:
        if isinstance(given, str) and (target := target_of_device(given)):
            return target
        raise


def device_name(given: object, target: Target) -> str:
    """What the driver calls the target, as a file's name has it: as the user spelt it, if that was the driver's way."""
    name = targets.device_name(target) or target.name
    if isinstance(given, str) and architecture_of(given):
        is_built_in = targets.device_name(target) is not None
        if re.search(r"[ _](OAM|VF)$", given) or (
            not is_built_in and re.match(r"(NVIDIA|AMD)[ _]|Orin$", given)
        ):
            name = given
        elif target.name == target.arch and not re.match(r"(?i)sm|gfx|compute|jetson|orin", given):
            name = f"{'NVIDIA' if target.vendor == 'nvidia' else 'AMD_Instinct'}_{given.upper()}"
    return re.sub(r"[\s/\\,]", "_", name.strip())
