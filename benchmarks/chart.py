"""Draw the README's chart from the rows that benchmarks/gpu.sh saves."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

KINDS = {None: ("peer", "#9aa0a6"), False: ("ours, exact", "#1a73e8"), True: ("ours, lossy", "#f9ab00")}


def transformer_panels(rows):
    """Each precision has its own turns with the peer. The peer's bar is from those of the first."""
    panels = {}
    for row in rows:
        if row.get("part") == "headline" and "x compile" in row:
            peer = {"mode": "torch.compile", "ms": row["peer ms"], "x compile": 1.0}
            bars = panels.setdefault(f"{row['family']}, {row['steps']} steps", [peer])
            bars.append(row | {"mode": row["case"].upper(), "lossy": row["case"] != "bf16"})
    return panels


def chart(panels, title, path):
    """`panels` has the rows of each model's bars. The first is above the others, which are in pairs."""
    first, *others = panels
    grid = [[first, first], *([*others, "."][i : i + 2] for i in range(0, len(others), 2))]
    heights = [len(panels[left]) + 1 for left, _ in grid]
    figure = Figure(figsize=(10, 1.2 + 0.3 * sum(heights)), layout="constrained")
    places = figure.subplot_mosaic(grid, height_ratios=heights)
    for model, rows in panels.items():
        axes = places[model]
        for lossy, (label, colour) in KINDS.items():
            if chosen := [row for row in rows if row.get("lossy") is lossy]:
                modes, times = ([row[key] for row in chosen] for key in ("mode", "ms"))
                bars = axes.barh(modes, times, color=colour, label=label)
                axes.bar_label(bars, [f"{r['ms']:.0f} ms, {r['x compile']:.2f}×" for r in chosen], padding=4)
        axes.invert_yaxis()
        axes.margins(x=0.25 if model == first else 0.65)
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_title(model, loc="left", fontsize="medium")
    places[first].legend(loc="lower right", frameon=False)
    figure.supxlabel("milliseconds from prompt to image; × is the speed against torch.compile")
    figure.suptitle(title)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("folder", type=Path, help="with speed.json and transformers.json; gets speed.png")
    folder = parser.parse_args().folder
    sdxl, transformers = (json.loads((folder / f"{n}.json").read_text()) for n in ("speed", "transformers"))
    panels = {"SDXL, 30 steps": sdxl["rows"]} | transformer_panels(transformers)
    chart(panels, f"1024×1024, {sdxl['device']}", folder / "speed.png")


if __name__ == "__main__":
    main()
