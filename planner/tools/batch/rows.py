"""What the readers give."""

from collections.abc import Iterator
from dataclasses import dataclass

from tileproof.planner.operations import Operation

MAX_ROWS = 100_000
DEFAULT_DTYPE = "bf16"


@dataclass(frozen=True, slots=True)
class Row:
    op: Operation | None
    """None where the row could not be read, and `error` says why."""
    name: str = ""
    line: int | None = None
    count: int = 1
    """How many times a model runs it in one forward pass."""
    error: str = ""
    tokens: int | None = None
    """The new tokens of a sequence in the forward pass that it belongs to."""
    title: str = ""
    """What a table shows in place of a long formula."""


@dataclass(frozen=True)
class Workload:
    rows: tuple[Row, ...]
    notes: tuple[str, ...] = ()
    """What the reader assumed or left out."""

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)
