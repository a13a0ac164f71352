"""Puts the drawings together into a page."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib import resources
from typing import Any

from tileproof.planner.backends.planned import Planned
from tileproof.planner.files import PathLike, write_text
from tileproof.planner.search.drawing import bars, lanes
from tileproof.planner.search.drawing.markup import Content, Markup, join, section, tag
from tileproof.planner.search.drawing.tiles import tiles
from tileproof.planner.tile.fields import SWAPPED
from tileproof.targets.instruction import Instruction

_USES = {"instruction": "", "qk_instruction": "the scores", "pv_instruction": "the output"}


@dataclass(frozen=True, repr=False)
class Page:
    title: str
    _body: Markup

    @staticmethod
    def of(status: str, subject: str, *body: Content) -> Page:
        heading = tag("h1", tag("span", status, class_=f"status {status}"), " ", subject)
        return Page(f"{status}: {subject}", join([heading, body]))

    @property
    def html(self) -> str:
        """The whole document. It has no scripts and loads nothing."""
        head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        parts = tag("head", Markup(head), tag("title", self.title)), tag("body", self._repr_html_())
        return f"<!doctype html>\n{tag('html', parts, lang='en')}\n"

    def save(self, path: PathLike) -> None:
        write_text(path, self.html)

    def _repr_html_(self) -> str:
        style = resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8")
        return tag("div", tag("style", Markup(style)), self._body, class_="tileproof")

    def __repr__(self) -> str:
        return f"<Page {self.title}>"


def draw_plan(plan: Planned, exact: bool = True) -> Iterator[Content]:
    used = plan.resources
    facts = {
        "predicted": f"{plan.predicted_us:,.1f} us",
        "shared bytes" if exact else "shared bytes, at most": f"{used.shared_bytes:,}",
        "threads": f"{used.threads:,}",
        "registers, at most": f"{used.registers}",
        "grid": " x ".join(map(str, used.grid)),
        "blocks per SM": f"{used.blocks_per_sm}",
        **({"workspace bytes": f"{used.workspace_bytes:,}"} if used.workspace_bytes else {}),
    }
    cards = (tag("div", tag("b", value), tag("span", name, class_="dim")) for name, value in facts.items())
    yield tag("div", cards, class_="facts")
    known = lanes.offered(plan.op, plan.targets)
    for warning in plan.warnings:
        yield tag("div", tag("p", tag("b", "Warning: "), warning), class_="warning")
        yield lanes.mismatch(warning, known)
    yield draw_tiles(plan)
    yield bars.shared_memory(plan)
    yield bars.predicted_time(plan)
    yield lanes.lane_layouts(_chosen(plan.schedule, known), bool(plan.schedule.get("transposed")))
    shown = {name: value for name, value in plan.schedule.items() if value != "auto"}
    fields = (tag("div", tag("span", name), tag("b", str(value))) for name, value in shown.items())
    yield section("Schedule", tag("div", fields, class_="fields"))


def _chosen(schedule: Mapping[str, Any], known: Mapping[str, Instruction]) -> dict[str, Instruction]:
    names = {use: str(schedule.get(field)).removesuffix(SWAPPED) for field, use in _USES.items()}
    return {use: known[name] for use, name in names.items() if name in known}


def draw_tiles(plan: Planned, title: str = "Tiles") -> Markup:
    chosen = _chosen(plan.schedule, lanes.offered(plan.op, plan.targets))
    return tiles(plan.op, plan.schedule, next(iter(chosen.values()), None), title)
