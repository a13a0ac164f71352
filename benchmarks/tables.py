"""Writes the results of `compare.py` into docs/benchmarks.md, and their plot beside it. Needs matplotlib."""

import argparse
import json
import re
import statistics
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
OURS = "tileproof"
TITLES = {
    "aligned": "bf16 matmul, aligned rows",
    "unaligned": "bf16 matmul, unaligned rows",
    "gelu": "bf16 matmul with bias and gelu",
    "fp8": "e4m3 matmul",
    "fp8_fast": "e4m3 matmul, fast accumulation",
    "mma": "bf16 matmul with mma.sync only",
    "f32": "f32 matmul",
    "attention": "bf16 attention",
}
PLOTTED = {"aligned": "cuBLAS", "unaligned": "cuBLAS", "attention": "cuDNN"}


def table(header, lines):
    rule = ["---", *["---:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *lines))


def peers(rows):
    return [name for name in rows[0]["us"] if name != OURS]


def ratio(row, peer):
    return row["us"][peer] / row["us"][OURS]


def markdown(results):
    groups = {name: [row for row in results["rows"] if row["group"] == name] for name in TITLES}
    groups = {name: rows for name, rows in groups.items() if rows}
    summary = []
    for name, rows in groups.items():
        for peer in peers(rows):
            ratios = [ratio(row, peer) for row in rows]
            figures = (statistics.geometric_mean(ratios), min(ratios), max(ratios))
            summary.append([TITLES[name], peer, str(len(rows)), *(f"{figure:.2f}x" for figure in figures)])
    parts = [
        f"{results['device']}, torch {results['torch']}. Above 1x, tileproof is the faster.",
        table(["Problems", "Against", "Rows", "Geometric mean", "Least", "Most"], summary),
        "![Speed of each first choice against cuBLAS and cuDNN](benchmarks.svg)",
    ]
    for name, rows in groups.items():
        lines = [
            [
                row["name"],
                f"{row['us'][OURS]:,.1f}",
                f"{row['predicted_us']:,.1f}",
                f"{row['flops'] / row['us'][OURS] / 1e6:,.0f}",
                *(f"{ratio(row, peer):.2f}x" for peer in peers(rows)),
            ]
            for row in rows
        ]
        parts += [
            f"### {TITLES[name]}",
            table(["Shape", "us", "Predicted us", "TFLOP/s", *peers(rows)], lines),
        ]
    return "\n\n".join(parts)


def plot(results, path):
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": OURS, "font.size": 8})
    rows = [row for row in results["rows"] if row["group"] in PLOTTED]
    ratios = [ratio(row, PLOTTED[row["group"]]) for row in rows]
    figure, axes = plt.subplots(figsize=(7, 0.17 * len(rows) + 0.8), layout="constrained")
    colours = ["tab:blue" if value >= 1 else "tab:orange" for value in ratios]
    axes.barh([row["name"] for row in rows], [value - 1 for value in ratios], left=1, color=colours)
    ticks = (0.8, 1, 1.25, 1.5, 2, 3, 4, 6)
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.set(
        xlabel=f"Speed against cuBLAS (matmul) or cuDNN (attention)\n{results['device']}",
        ylim=(len(rows), -1),
    )
    axes.minorticks_off()
    axes.grid(axis="x", alpha=0.3)
    figure.savefig(path, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    results = json.loads(parser.parse_args().results.read_text())
    page = DOCS / "benchmarks.md"
    marked = re.compile(r"(?<=<!-- tables.py begin -->\n).*(?=<!-- tables.py end -->)", re.DOTALL)
    page.write_text(marked.sub(lambda _: f"\n{markdown(results)}\n\n", page.read_text()))
    plot(results, DOCS / "benchmarks.svg")


if __name__ == "__main__":
    main()
