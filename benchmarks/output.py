"""The results, as Markdown tables and as a chart."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from benchmarks.processes import MB
from benchmarks.speed import Measurement
from benchmarks.workloads import WORKLOADS


def table(title: str, heads: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [heads, ["---", *["---:"] * (len(heads) - 1)], *rows]
    return f"### {title}\n\n" + "".join(f"| {' | '.join(map(str, row))} |\n" for row in lines)


def spread(seconds: Sequence[float]) -> str:
    """Half the interquartile range, over the median."""
    if len(seconds) < 2:
        return ""
    low, median, high = statistics.quantiles(seconds, method="inclusive")
    return f"±{(high - low) / 2 / median:.0%}"


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.0f}" if seconds >= 0.1 else f"{seconds * 1e3:.3g}"


def speed_table(workload: str, measurements: Sequence[Measurement]) -> str:
    heads = ("side", "ms a call", "spread", "time over ours", "first call, s", "warm, s", "peak MB")
    rows = [
        (
            m.side,
            milliseconds(m.median),
            spread(m.seconds),
            f"{m.median / measurements[0].median:.2f}",
            f"{m.cold:.1f}",
            "" if m.warm is None else f"{m.warm:.1f}",
            f"{m.peak_bytes / MB:,.0f}",
            f"{m.error:.0e}" if m.error else "",
        )
        for m in measurements
    ]
    return table(WORKLOADS[workload].title, (*heads, "error"), rows)


def chart(results: Mapping[str, Sequence[Measurement]], path: Path) -> None:
    """Each peer's time over ours. Bars to the left of 1 are where we lose."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    peers = {w: [m for m in ms if not m.side.startswith("Tremula")] for w, ms in results.items()}
    figure = Figure(figsize=(8, 0.8 + 0.22 * sum(len(ms) + 1.5 for ms in peers.values())))
    axes, row = figure.subplots(), 0.0
    for workload, measurements in peers.items():
        place = {"transform": axes.get_yaxis_transform(), "va": "center", "fontsize": 9}
        axes.text(-0.85, row, WORKLOADS[workload].title, weight="bold", **place)
        for measurement in measurements:
            row += 1
            ratio = measurement.median / results[workload][0].median
            axes.barh(row, ratio - 1, left=1, color="#2a7f62" if ratio >= 1 else "#c0504d")
            axes.text(-0.81, row, measurement.side, **place)
            axes.text(max(ratio, 1) * 1.05, row, f"{ratio:.2f}x", va="center", fontsize=9)
        row += 1.5
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", yticks=[], ylim=(row - 0.5, -1), xlabel="The peer's time over Tremula's")
    ticks = [0.5, 1, 2, 5, 10, 20, 50, 100]
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.spines[["left", "right", "top"]].set_visible(False)
    figure.set_layout_engine("tight")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "tremula"}):
        figure.savefig(path, metadata={"Date": None})
