"""chart.py RESULTS CHART: draws server CPU for a request, one panel for each group of contenders in the results."""

import json
import statistics
import sys
from pathlib import Path
from typing import Any

from matplotlib import pyplot, ticker

results, chart = map(Path, sys.argv[1:])
groups: dict[str, list[tuple[str, list[float]]]] = {}
for case, entries in json.loads(results.read_text()).items():
    for entry in (each for each in entries if "cpu_us" in each):
        group, _, name = entry["name"].rpartition(": ")
        groups.setdefault(group or case, []).append((name, entry["cpu_us"]))
chart.unlink(missing_ok=True)
if groups:
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    heights = [len(bars) + 1 for bars in groups.values()]
    figure, panels = pyplot.subplots(
        len(groups), figsize=(8, 0.26 * sum(heights) + 0.35 * len(groups)), height_ratios=heights, squeeze=False
    )
    panel: Any
    for (title, bars), (panel,) in zip(groups.items(), panels, strict=True):
        for place, (name, passes) in enumerate(bars):
            value, colour = statistics.median(passes), "#0b6bcb" if "Oarlock" in name else "#9aa5b1"
            panel.barh(place, value, color=colour, xerr=[[value - min(passes)], [max(passes) - value]])
            label = f"{value:,.0f}" if value > 20 else f"{value:.1f}"
            panel.annotate(label, (max(passes), place), (6, 0), textcoords="offset points", va="center")
        panel.set_yticks(range(len(bars)), [name for name, _ in bars])
        panel.set_xlim(0, 1.12 * max(max(passes) for _, passes in bars))
        panel.xaxis.set_major_locator(ticker.NullLocator())
        panel.set_title(f"{title}: µs of server CPU for a request", loc="left", fontweight="bold")
        panel.set_ylim(len(bars) - 0.3, -0.7)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.tight_layout()
    figure.savefig(chart, metadata={"Date": None, "Creator": None})
    print(f"\nThe figures are in {results}, and their chart in {chart}.")
