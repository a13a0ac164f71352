"""What `plan_many` answers."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, TypeAlias

from tileproof.planner.operations.arguments import argument_text
from tileproof.planner.search.explain.explanation import Explanation
from tileproof.planner.search.plans.plan import Plan
from tileproof.planner.tools.batch.rows import Row
from tileproof.planner.tools.tables import aligned, to_csv

Status: TypeAlias = Literal["invalid", "infeasible", "unknown", "feasible", "optimal"]

_WORST_FIRST: tuple[Status, ...] = ("invalid", "infeasible", "unknown", "feasible", "optimal")
_TILES = ("tile_m", "tile_n", "tile_k", "tile_q", "tile_kv")


@dataclass(frozen=True, slots=True)
class Result:
    row: Row
    status: Status
    plan: Plan | None = None
    message: str = ""
    """Why there is no plan, in one line."""
    explanation: Explanation | None = None
    share: float | None = None
    """Its part of the predicted time, count included, of the planned rows with the same `tokens`."""

    def to_dict(self) -> dict[str, Any]:
        row, plan = self.row, self.plan
        return {
            "line": row.line,
            "name": row.name,
            "count": row.count,
            "tokens": row.tokens,
            "op": None if row.op is None else row.op.to_dict(),
            "status": self.status,
            "message": self.message,
            "lowering": plan and plan.lowering,
            "schedule": plan and plan.schedule.to_dict(),
            "resources": plan and {**asdict(plan.resources), "grid": list(plan.resources.grid)},
            "predicted_us": plan and plan.predicted_us,
            "share": self.share,
            "warnings": list(plan.warnings) if plan else [],
            "explanation": None if self.explanation is None else self.explanation.to_dict(),
        }

    def _cells(self) -> dict[str, object]:
        row, plan = self.row, self.plan
        cells: dict[str, object] = {"line": row.line, "name": row.name, "count": row.count}
        cells |= {} if row.tokens is None else {"tokens": row.tokens}
        cells |= {"status": self.status, "message": self.message}
        if row.op is not None:
            arguments = {name: value for name, value in row.op.arguments.items() if value is not None}
            cells |= {"op": row.op.kind, **{name: argument_text(each) for name, each in arguments.items()}}
        if plan is not None:
            used = {**asdict(plan.resources), "grid": "x".join(map(str, plan.resources.grid))}
            cells |= {
                "predicted_us": round(plan.predicted_us, 3),
                "share": self.share and round(self.share, 4),
                **used,
                **{"schedule." * (name in cells) + name: value for name, value in plan.schedule.items()},
            }
        return cells


def with_shares(results: Sequence[Result]) -> tuple[Result, ...]:
    totals: dict[int | None, float] = defaultdict(float)
    times = [item.plan.predicted_us * item.row.count if item.plan else 0.0 for item in results]
    for item, time in zip(results, times, strict=True):
        totals[item.row.tokens] += time
    return tuple(
        replace(item, share=time / totals[item.row.tokens]) if time else item
        for item, time in zip(results, times, strict=True)
    )


@dataclass(frozen=True, repr=False)
class Batch:
    """One result for each row, in the rows' order."""

    results: tuple[Result, ...]
    targets: tuple[str, ...]
    notes: tuple[str, ...] = ()

    def __iter__(self) -> Iterator[Result]:
        return iter(self.results)

    def __len__(self) -> int:
        return len(self.results)

    def __getitem__(self, index: int) -> Result:
        return self.results[index]

    @property
    def status(self) -> Status:
        """The worst of the rows'."""
        present = {result.status for result in self}
        return next((status for status in _WORST_FIRST if status in present), "optimal")

    @property
    def summary(self) -> str:
        counts = Counter(result.status for result in self)
        parts = ", ".join(f"{counts[status]:,} {status}" for status in _WORST_FIRST[::-1] if counts[status])
        return (
            f"{len(self):,} problem{'s' * (len(self) != 1)} on {', '.join(self.targets)}: {parts or 'none'}"
        )

    def __repr__(self) -> str:
        return f"<Batch of {self.summary}>"

    def to_dict(self) -> dict[str, Any]:
        results = [result.to_dict() for result in self]
        return {
            "status": self.status,
            "targets": list(self.targets),
            "notes": list(self.notes),
            "results": results,
        }

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    def to_csv(self) -> str:
        """Every argument, resource and field. `read_shapes` reads it back as the same problems."""
        header = list(dict.fromkeys(name for result in self for name in result._cells()))
        return to_csv(header, (list(map(result._cells().get, header)) for result in self))

    def __str__(self) -> str:
        labels = [
            name for name, usual in (("line", None), ("name", ""), ("count", 1))
            if any(getattr(result.row, name) != usual for result in self)
        ]  # fmt: skip
        if len({result.row.tokens for result in self}) > 1:
            labels.insert(0, "tokens")
        rows: list[list[object]] = []
        for result in self:
            start = [
                *(getattr(result.row, name) for name in labels),
                result.row.title or result.row.op,
                result.status,
            ]
            if (plan := result.plan) is None:
                rows.append([*start, result.message])
                continue
            fields = plan.schedule
            tile = "x".join(str(fields[name]) for name in _TILES if name in fields)
            figures = [plan.resources.shared_bytes, plan.predicted_us, f"{result.share or 0:6.1%}"]
            rows.append([*start, tile, fields.get("warps"), fields.get("stages"), *figures])
        header = [
            *labels,
            "problem",
            "status",
            "tile",
            "warps",
            "stages",
            "shared_bytes",
            "predicted_us",
            "share",
        ]
        return "\n".join([aligned(header, rows), self.summary, *(f"note: {note}" for note in self.notes)])
