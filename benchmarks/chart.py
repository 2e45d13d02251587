"""Draws the README's chart from Markdown tables, as the benchmark prints them.

`python -m benchmarks.chart PAGE PICTURE` draws it from a page, and needs only matplotlib.
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

RATIO = "Peer's time / ours"
PEAK = "Our peak, bytes per parameter"
OURSELVES = "Our ordinary step"  # The peer of a step inside backward.
HEADLINES = (  # The README's bars.
    "bf16, master",
    "bf16, no master, 8-bit moments, in backward",
    "gpt2, AdamW",
    "gpt2, bf16, master, clipping",
    "gpt2, bf16, no master, 8-bit moments",
    "Adafactor, gpt2, bf16, no master",
    "features, 26 tables, batch 4096",
    "table, bags, dim 64, Zipf, one thread",
)
_OURS, _THEIRS = "#2b7a9b", "#c8642b"


class Bar(NamedTuple):
    peer: str
    ratio: float  # The peer's time over ours.


def _rows(markdown: str, column: str) -> Iterator[dict[str, str]]:
    """The rows of every table that has this column."""
    columns: list[str] = []
    for line in markdown.splitlines():
        cells = [cell.strip() for cell in line.split("|")[1:-1]]
        if not line.startswith("|"):
            columns = []
        elif not columns:
            columns = cells
        elif column in columns and not cells[0].startswith("--"):
            yield dict(zip(columns, cells, strict=True))


def fastest_peers(markdown: str) -> dict[str, Bar]:
    """Each workload's fastest peer. A row with no workload belongs to the workload above it."""
    best: dict[str, Bar] = {}
    workload = ""
    for row in _rows(markdown, RATIO):
        workload = row["Workload"] or workload
        bar = Bar(row["Peer"], float(row[RATIO].split()[0]))
        if bar.peer != OURSELVES and (workload not in best or bar.ratio < best[workload].ratio):
            best[workload] = bar
    return best


def peaks(markdown: str) -> tuple[dict[str, float], dict[str, float]]:
    """The peak bytes per parameter of the peers' modes, and of ours."""
    rows = [row for row in _rows(markdown, PEAK) if "Trainer" not in row["Peer"]]
    theirs = {row["Peer"]: float(row["Peer's peak"]) for row in rows if row["Peer"] != OURSELVES}
    return theirs, {row["Workload"].partition(", ")[2]: float(row[PEAK]) for row in rows}


def _draw_speed(axes: Any, best: dict[str, Bar]) -> None:
    """A bar for each workload, in another colour where the peer is faster."""
    ratios = [bar.ratio for bar in best.values()]
    bars = axes.barh(list(best), ratios, color=[_OURS if r >= 1 else _THEIRS for r in ratios])
    labels = [f" {bar.ratio:.2f}x  {bar.peer}" for bar in best.values()]
    axes.bar_label(bars, labels, fontsize=9, bbox={"color": "white", "pad": 0}, padding=2)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlim(0, 1.6 * max(ratios))
    axes.set_xlabel("Fastest peer's time / Stepwell's time. Above 1, Stepwell is faster")


def _draw_memory(axes: Any, theirs: dict[str, float], ours: dict[str, float]) -> None:
    ours = {f"Stepwell, {name}": ours[name] for name in sorted(ours, key=lambda n: -ours[n])}
    modes, colours = theirs | ours, [_THEIRS] * len(theirs) + [_OURS] * len(ours)
    axes.bar_label(axes.barh(list(modes), modes.values(), color=colours), fontsize=9, padding=2)
    axes.set_xlabel("Peak bytes per parameter while training a Llama of 171M weights")


def draw(markdown: str, picture: Path, only: tuple[str, ...] = ()) -> None:
    """Draws the peak memory, if there are figures for it, and under it the speed."""
    from matplotlib.figure import Figure

    best, (theirs, ours) = fastest_peers(markdown), peaks(markdown)
    if only:
        best = {name: bar for name, bar in best.items() if name in only}
        ours = {name: peak for name, peak in ours.items() if name in only}
    heights = [count + 2 for count in (len(theirs) + len(ours), len(best)) if count]
    if not heights:
        raise ValueError("there is nothing to draw: no row compares Stepwell with a peer")
    figure = Figure(figsize=(11, 1 + 0.25 * sum(heights)), layout="constrained")
    panels = figure.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    if ours:
        _draw_memory(panels[0], theirs, ours)
    if best:
        _draw_speed(panels[-1], best)
    for axes in panels:
        axes.margins(y=0.01)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(picture, dpi=100)


if __name__ == "__main__":
    draw(Path(sys.argv[1]).read_text(), Path(sys.argv[2]), HEADLINES)
