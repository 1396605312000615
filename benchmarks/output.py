"""The results, as Markdown tables and as a chart."""

import dataclasses
import importlib.metadata
import json
import platform
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks.processes import MB
from benchmarks.speed import Measurement
from benchmarks.workloads import REAL, WORKLOADS

Races = Mapping[str, Sequence[Measurement]]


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


def machine(device: str = "cpu") -> str:
    processor = torch.cpu.get_capabilities().get("cpu_name", platform.machine())
    name = torch.cuda.get_device_name() if device == "cuda" else processor
    libraries = ("torch", "transformers", "jax", "onnxruntime")
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in libraries)
    return f"{name}, {torch.get_num_threads()} threads; {versions}"


def _megabytes(size: int) -> str:
    return f"{max(size, 0) / MB:,.0f}"


def _adds(measurement: Measurement) -> int:
    return measurement.peak_bytes - measurement.floor_bytes


def speed_table(workload: str, measurements: Sequence[Measurement]) -> str:
    timed = [m for m in measurements if m.seconds]
    columns = {
        "side": [m.side + (" (FAILED)" if m.failure else "") for m in timed],
        "ms a call": [milliseconds(m.median) for m in timed],
        "spread": [spread(m.seconds) for m in timed],
        "over the first": [f"{m.median / timed[0].median:.2f}" for m in timed],
        "first call, s": ["" if m.cold is None else f"{m.cold:.1f}" for m in timed],
        "warm, s": ["" if m.warm is None else f"{m.warm:.1f}" for m in timed],
        "peak MB": [_megabytes(m.peak_bytes) for m in timed],
        "a call adds, MB": [_megabytes(_adds(m)) for m in timed],
    }
    for form in ("as timed", "no dropout", "no kinks"):
        head = "error" if form == "as timed" else f"error, {form}"
        columns[head] = [f"{m.errors[form]:.0e}" if form in m.errors else "" for m in timed]
    columns = {head: cells for head, cells in columns.items() if any(cells)}
    text = table(WORKLOADS[workload].title, list(columns), zip(*columns.values(), strict=True))
    return text + "".join(f"\n{m.side} failed: {m.failure}\n" for m in measurements if m.failure)


def _contests(races: Races) -> dict[str, tuple[Measurement, list[Measurement]]]:
    """Our leading side and the peers, real sizes first, wherever both gave a right result."""
    contests = {}
    for name in sorted(races, key=lambda name: name not in REAL):
        good = {m.side: m for m in races[name] if m.seconds and not m.failure}
        peers = [m for side, m in good.items() if not side.startswith("Tremula")]
        if peers and WORKLOADS[name].sides[0] in good:
            contests[name] = good[WORKLOADS[name].sides[0]], peers
    return contests


def summary(races: Races) -> str:
    rows = []
    for name, (ours, peers) in _contests(races).items():
        ratios = {m.side: f"{m.median / ours.median:.2f}x" for m in peers}
        fastest = min(peers, key=lambda m: m.median)
        rows.append(
            (
                WORKLOADS[name].title,
                milliseconds(ours.median),
                ratios.get("eager", ""),
                ratios.get("torch.compile", ""),
                f"**{ratios[fastest.side]}** ({fastest.side})",
                f"{_megabytes(ours.peak_bytes)} / {_megabytes(min(m.peak_bytes for m in peers))}",
                f"{_megabytes(_adds(ours))} / {_megabytes(min(map(_adds, peers)))}",
            )
        )
    heads = (
        *("work", "Tremula, ms", "times eager", "times torch.compile", "times the fastest peer"),
        *("peak MB, ours / least peer's", "a call adds, MB"),
    )
    return table("Summary", heads, rows) if rows else ""


class Report:
    """Prints each result as it comes, and keeps the files in ``folder`` up to date."""

    def __init__(self, device: str, folder: Path | None) -> None:
        self.races: dict[str, Sequence[Measurement]] = {}
        self.failed: list[str] = []
        self._machine, self._folder = machine(device), folder
        self._texts: dict[str, str] = {}
        print(f"{self._machine}\n", flush=True)
        if folder:
            folder.mkdir(parents=True, exist_ok=True)

    def add_race(self, name: str, measurements: Sequence[Measurement]) -> None:
        self.races[name] = measurements
        self.failed += [f"{name} ({m.side})" for m in measurements if m.failure]
        self.add_text(name, speed_table(name, measurements))

    def add_note(self, name: str, note: str, failed: bool = False) -> None:
        self.failed += [name] * failed
        self.add_text(name, f"{name}: {'FAILED: ' * failed}{note}\n")

    def add_text(self, name: str, text: str) -> None:
        self._texts[name] = text
        print(text, flush=True)
        if self._folder:
            parts = (f"{self._machine}\n", summary(self.races), *self._texts.values())
            (self._folder / "results.md").write_text("\n".join(parts), "utf-8")
            races = {name: list(map(dataclasses.asdict, ms)) for name, ms in self.races.items()}
            other = {name: text for name, text in self._texts.items() if name not in races}
            record = {"machine": self._machine, "races": races, "other": other}
            (self._folder / "results.json").write_text(json.dumps(record, indent=1))


def chart(races: Races, path: Path) -> None:
    """Each peer's time over ours. Bars to the left of 1 are where we lose."""
    from matplotlib.figure import Figure

    contests = _contests(races)
    figure = Figure(figsize=(8, 0.8 + 0.22 * sum(len(ms) + 1.5 for _, ms in contests.values())))
    axes, row = figure.subplots(), 0.0
    for workload, (ours, measurements) in contests.items():
        place = {"transform": axes.get_yaxis_transform(), "va": "center", "fontsize": 9}
        axes.text(-0.85, row, WORKLOADS[workload].title, weight="bold", **place)
        for measurement in measurements:
            row += 1
            ratio = measurement.median / ours.median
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
    save(figure, path)


def save(figure: Any, path: Path) -> None:
    """The same figure gives the same file."""
    from matplotlib import rc_context

    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "tremula"}):
        figure.savefig(path, metadata={"Date": None})
