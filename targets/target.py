"""A GPU as a record. The built-in ones are the TOML files beside this module."""

import re
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, model_validator

FORMAT_VERSION = 1

Feature = Literal[
    "cp_async", "tma", "cluster", "multicast", "setmaxnreg", "stmatrix", "dependent_launch", "fnuz_fp8"
]
# The bounds are far past any GPU, and keep products of these inside the solver's integers.
Count = Annotated[int, Field(strict=True, gt=0, le=2**16)]
Amount = Annotated[int, Field(strict=True, gt=0, le=2**24)]
Side = Annotated[int, Field(strict=True, gt=0, le=512)]
Extent = Annotated[int, Field(strict=True, gt=0, le=2**32)]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Limits(_Record):
    """On AMD, read compute unit for SM, workgroup for block, wave for warp and LDS for shared memory."""

    shared_per_block: Amount
    shared_per_sm: Amount
    shared_reserved: Annotated[int, Field(strict=True, ge=0)]
    """Bytes that the system adds to each block."""
    shared_unit: Count
    banks: Count
    threads_per_block: Count
    threads_per_sm: Count
    blocks_per_sm: Count
    registers_per_sm: Amount
    register_partitions: Count
    register_unit: Count
    """A warp's registers are allocated in multiples of this many."""
    registers_per_thread: Count
    grid: tuple[Extent, Extent, Extent]
    cluster_size: Count = 1
    cluster_sms: Annotated[tuple[Count, ...], Field(min_length=1, max_length=64)] | None = None
    """The SMs that clusters of 1, 2, 3 and so on fill, on a GPU with as many as the first says."""
    tensor_memory_columns: Annotated[int, Field(strict=True, ge=0, le=2**16)] = 0
    """Each is 128 lanes of 32 bits."""


class Rates(_Record):
    clock_mhz: Count
    dram_gbps: Amount
    l2_bytes: Extent
    macs_per_sm_clock: dict[str, Count]
    """Dense multiply-adds by operand type, at 32-bit accumulation."""


_Digit = dict[Literal["extent", "row", "col"], Annotated[int, Field(strict=True, ge=0, le=512)]]
LayoutDigits = dict[Literal["lane", "register"], tuple[_Digit, ...]]


class AddedInstruction(_Record):
    """An instruction that a target's own file describes, as a row of the built-in sets does."""

    family: Literal["mma", "wgmma", "tcgen05", "mfma", "wmma"]
    types: Annotated[dict[str, tuple[str, ...]], Field(min_length=1)]
    """Each operand type, with the accumulator types that go with it."""
    m: Side
    n: Side
    k: Side
    a: str | LayoutDigits
    """A built-in layout such as "mma.pair", with ".T" for its transpose, or the digits of one."""
    b: str | LayoutDigits | None = None
    d: str | LayoutDigits
    rate_divisor: Count = 1


class Calibration(_Record):
    device: str
    """The GPU that the constants were fitted on."""
    constants: dict[str, PositiveFloat]
    """Cost-model constants by name. One that is missing takes its default."""


class Target(_Record):
    format_version: Literal[1] = 1
    name: Annotated[str, Field(pattern=r"^[^\x00-\x1f\x7f]+$")]
    vendor: Literal["nvidia", "amd"]
    arch: str
    """Such as sm_90 or gfx950."""
    aliases: tuple[str, ...] = ()
    sm_count: Count
    warp_size: Count
    features: tuple[Feature, ...] = ()
    instruction_sets: Annotated[tuple[str, ...], Field(min_length=1)]
    instructions: tuple[AddedInstruction, ...] = ()
    limits: Limits
    rates: Rates
    calibration: Calibration | None = None
    sources: dict[str, str] = {}
    """Where each fact comes from, by the key or table that holds it."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        pattern, example = (r"sm_\d{2,3}", "sm_90") if self.vendor == "nvidia" else (r"gfx\w{3,4}", "gfx942")
        if not re.fullmatch(pattern, self.arch):
            raise ValueError(
                f"arch = {self.arch!r}: an architecture of {self.vendor} is written like {example}"
            )
        limits = self.limits
        if limits.shared_per_block + limits.shared_reserved > limits.shared_per_sm:
            raise ValueError(
                f"limits.shared_per_block ({limits.shared_per_block:,}) plus shared_reserved "
                f"({limits.shared_reserved:,}) is more than shared_per_sm ({limits.shared_per_sm:,})"
            )
        if not self.warp_size <= limits.threads_per_block <= limits.threads_per_sm:
            raise ValueError("limits.threads_per_block must be from warp_size to threads_per_sm")
        if limits.cluster_sms and max(limits.cluster_sms) > limits.cluster_sms[0]:
            raise ValueError("limits.cluster_sms starts with all of a GPU's SMs, so no later entry is larger")
        return self

    def __hash__(self) -> int:
        return hash((self.name, self.arch))

    @property
    def facts(self) -> dict[str, int]:
        """The numbers that a user's model or heuristic may name."""
        numbers = {
            "sm_count": self.sm_count,
            "warp_size": self.warp_size,
            **dict(self.limits),
            **dict(self.rates),
        }
        return {name: value for name, value in numbers.items() if isinstance(value, int)}

    def has(self, feature: Feature) -> bool:
        return feature in self.features
