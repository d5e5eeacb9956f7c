"""Results as a table and as a chart."""


def cell(value):
    if isinstance(value, float):
        return f"{value:.0f}" if value >= 100 else f"{value:.3g}"
    return str(value)


def table(rows):
    columns = list(dict.fromkeys(key for row in rows for key in row))
    lines = [columns, ["---"] * len(columns), *([cell(row.get(key, "")) for key in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def chart(rows, title, path):
    from matplotlib.figure import Figure

    kinds = {None: ("peer", "#9aa0a6"), False: ("ours, exact", "#1a73e8"), True: ("ours, lossy", "#f9ab00")}
    figure = Figure(figsize=(8, 1.2 + 0.4 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for lossy, (label, colour) in kinds.items():
        if chosen := [row for row in rows if row.get("lossy") is lossy]:
            bars = axes.barh(
                [r["mode"] for r in chosen], [r["ms"] for r in chosen], color=colour, label=label
            )
            axes.bar_label(bars, [f"{r['ms']:.0f} ms, {r['x compile']:.2f}×" for r in chosen], padding=4)
    axes.invert_yaxis()
    axes.margins(x=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set(xlabel="milliseconds from prompt to image; × is the speed against torch.compile", title=title)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, dpi=110)
