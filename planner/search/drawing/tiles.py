"""Draws how the output is cut into block tiles, those into warp tiles, and those into instructions."""

from collections.abc import Mapping
from typing import Any

from tileproof.planner.operations import Operation
from tileproof.planner.search.drawing.markup import INK, RED, Markup, figure, rect, section, svg, tag
from tileproof.planner.tile.fields import SWAPPED
from tileproof.targets.instruction import Instruction

_SIDE, _MARGIN = 250.0, 22.0
_THINNEST = 40.0
_MOST_LINES = 64
_FILLS = ("#eef1f6", "#a9c6ee", "#f6cf9f", "#9bd6bd")  # each level's part is the next level's whole

Shape = tuple[int, int]


def tiles(op: Operation, schedule: Mapping[str, Any], instruction: Instruction | None, title: str) -> Markup:
    if (tiled := op.tiled) is None:
        return Markup("")
    rows, cols = tiled.axes
    whole = tiled.extents[0].hi, tiled.extents[1].hi
    block = schedule[f"tile_{rows}"], schedule[f"tile_{cols}"]
    what = tiled.title + ("" if all(size.is_const for size in tiled.extents) else ", at its largest")
    if "tile_k" in schedule:
        remark = f"Each steps through k by {schedule['tile_k']}."
        remark += f" k is split {schedule['split_k']} ways." if schedule.get("split_k", 1) > 1 else ""
    else:
        remark = "A block takes one row of tiles, from left to right." + " Grey is masked." * tiled.causal
    panels = [_panel(0, what, whole, "block tile", block, tiled.axes, remark, tiled.causal)]
    if instruction is None:
        return section(title, tag("div", panels, class_="row"), _no_warp_tiles(schedule))
    if f"warp_tile_{rows}" in schedule:
        warp = schedule[f"warp_tile_{rows}"], schedule[f"warp_tile_{cols}"]
    else:  # waves share out the rows
        warp = -(-block[0] // schedule["warps"]), block[1]
    issuer = "warpgroup" if instruction.family == "wgmma" else "thread" if instruction.lanes == 1 else "warp"
    producers = schedule.get("producer_warps", 0)
    remark = f"Each belongs to one {issuer}."
    remark += f" {_count(producers, 'more warp')} only load{'s' * (producers == 1)}." if producers else ""
    panels.append(_panel(1, "Block tile", block, "warp tile", warp, (rows, cols), remark))
    swapped = str(schedule.get("instruction")).endswith(SWAPPED)
    shape = (instruction.n, instruction.m) if swapped else (instruction.m, instruction.n)
    remark = f"Each is one {instruction.name}{SWAPPED * swapped}, {instruction.k} deep."
    panels.append(_panel(2, "Warp tile", warp, "instruction tile", shape, (rows, cols), remark))
    return section(title, tag("div", panels, class_="row"))


def _no_warp_tiles(schedule: Mapping[str, Any]) -> Markup:
    if any(name.endswith("instruction") for name in schedule):
        return tag(
            "p", "This GPU has no such instruction for the type, so there is none to draw.", class_="dim"
        )
    if "warps" not in schedule:
        return Markup()
    warps = _count(schedule["warps"], "warp")
    return tag("p", f"The compiler shares a tile among its {warps}, and picks the instruction.", class_="dim")


def _count(number: int, thing: str) -> str:
    return f"{number:,} {thing}{'s' * (number != 1)}"


def _panel(
    level: int,
    title: str,
    whole: Shape,
    name: str,
    part: Shape,
    axes: tuple[str, str],
    remark: str,
    causal: bool = False,
) -> Markup:
    down, across = (-(-size // step) for size, step in zip(whole, part, strict=True))
    covered = down * part[0], across * part[1]
    height, width = (max(_SIDE * size / max(covered), _THINNEST) for size in covered)
    inside = width * whole[1] / covered[1], height * whole[0] / covered[0]
    cell = width / across, height / down
    shapes = [rect(0, 0, *inside, _FILLS[level])]
    if causal:
        # The mask's edge ends at the last query and the last key, and moves one key for each query.
        steps = min(whole)
        x, y = inside[0] * (1 - steps / whole[1]), inside[1] * (1 - steps / whole[0])
        corners = f"{x:.1f},0 {inside[0]:.1f},0 {inside[0]:.1f},{inside[1]:.1f} {x:.1f},{y:.1f}"
        shapes.append(tag("polygon", points=corners, fill="#c9ced8"))
    shapes.append(rect(0, 0, max(cell[0], 3.0), max(cell[1], 3.0), _FILLS[level + 1]))
    if covered != whole:
        edge = f"M{inside[0]:.1f} 0H{width:.1f}V{height:.1f}H0V{inside[1]:.1f}H{inside[0]:.1f}z"
        shapes.append(tag("path", d=edge, fill=RED if level else "#fff", opacity="0.55"))
        remark += " Red is left over: they do not divide it." if level else " The last ones pass the edge."
    lines = [f"M{i * cell[0]:.1f} 0v{height:.1f}" for i in range(0, across, -(-across // _MOST_LINES))]
    lines += [f"M0 {i * cell[1]:.1f}h{width:.1f}" for i in range(0, down, -(-down // _MOST_LINES))]
    if max(down, across) > _MOST_LINES:
        remark += " Not every line is drawn."
    shapes.append(tag("path", d="".join(lines), stroke=INK, stroke_opacity="0.3", fill="none"))
    shapes.append(rect(0, 0, width, height, "none", stroke=INK))
    shapes.append(tag("text", axes[1], x=width / 2, y=-7, text_anchor="middle"))
    shapes.append(tag("text", axes[0], x=-6, y=height / 2 + 4, text_anchor="end"))
    caption = f"{down:,} x {across:,} {name}{'s' * (down * across > 1)} of {part[0]} x {part[1]}. {remark}"
    moved = tag("g", shapes, transform=f"translate({_MARGIN} {_MARGIN})")
    drawing = svg(_SIDE + _MARGIN + 2, height + _MARGIN + 2, caption, moved)
    return figure(f"{title}: {whole[0]:,} x {whole[1]:,}", drawing, caption)
