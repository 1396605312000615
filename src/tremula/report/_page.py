"""The report's page. It has no scripts, and loads nothing."""

import heapq
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element, tostring

import torch

from tremula import __version__
from tremula.report import _decisions, _memory
from tremula.report._html import code, duration, note, section, share, size, table, tag
from tremula.report._style import STYLE
from tremula.report._subject import Hint, Subject
from tremula.report._timeline import timeline
from tremula.report._timing import Call
from tremula.runtime.executable import Executable
from tremula.runtime.summary import Summary
from tremula.transforms.step import Step

_MOST_OPERATORS, _MOST_TENSORS = 20, 10
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def page(executable: Executable, subject: Subject, calls: Sequence[Call], wanted: int) -> str:
    step, summary = executable.transformed, executable.summary()
    call = calls[-1] if calls else None
    fusion = table(("What", "Fused", "Why"), _decisions.fusion_rows(step, summary))
    sections = [
        section("plan", "Plan", _pairs(_decisions.plan_rows(step, summary), "pairs")),
        section("fusion", "Fusion", fusion),
        *([_stages(call), _operators(call, summary)] if call else []),
        timeline(step, call),
        _memory_section(step),
        _hints(subject.hints),
        _graphs(executable),
    ]
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{subject.name}: Tremula report"),
        tag("style", STYLE),
    )
    body = tag(
        "body",
        tag("h1", subject.name),
        note(
            f"Tremula {__version__}, PyTorch {torch.__version__}, "
            f"{time.strftime('%Y-%m-%d %H:%M %Z')}. {_progress(len(calls), wanted)}"
        ),
        _pairs(_headlines(step, summary, call), "cards"),
        tag("nav", *(tag("a", s[0].text or "", href=f"#{s.get('id')}") for s in sections)),
        tag("main", *sections),
    )
    document = tag("html", head, body, lang="en")
    return "<!DOCTYPE html>\n" + tostring(document, encoding="unicode", method="html")


def _progress(measured: int, wanted: int) -> str:
    if measured:
        return f"Times are those of measured call {measured} of {wanted}; trace.json has them all."
    if wanted:
        return "There are no times yet: call the model, and this page is written again."
    return "No call was to be measured."


def _pairs(rows: Iterable[Sequence[str]], style: str) -> Element:
    pairs = (tag("div", tag("dt", name), tag("dd", text)) for name, text in rows)
    return tag("dl", *pairs, class_=style)


def _headlines(step: Step, summary: Summary, call: Call | None) -> list[tuple[str, str]]:
    stored = sum(tensor.spec.nbytes for tensor in _memory.stored_tensors(step))
    plan = step.layout.plan
    return [
        ("Back end", summary.backend),
        *([("One call", duration(call.seconds))] if call else []),
        ("Micro-batches a call", f"{plan.micro_batches * plan.replicas:,}"),
        ("Fusion width", str(summary.fusion_width)),
        ("Stages", str(summary.stages)),
        ("Weights and state", size(stored)),
    ]


def _stages(call: Call) -> Element:
    rows: list[Sequence[Element | str]] = []
    for part in sorted(call.runs, key=lambda part: _natural(part.role.track)):
        runs, total = call.runs[part], call.totals[part]
        times = (duration(total / runs), duration(total), share(total, call.seconds))
        rows.append((*part.role, part.name, part.device, f"{runs:,}", *times))
    rest = max(call.seconds - sum(call.totals.values()), 0)
    rows.append(
        ("Runtime", "copies and control", *[""] * 4, duration(rest), share(rest, call.seconds))
    )
    heads = ("Where", "Work", "Routine", "Device", "Runs", "Each", "Total", "Share of the call")
    return section(
        "stages",
        "Time by stage",
        table(heads, rows, numbers=range(4, 8)),
        note(
            "A measured call returns to Python after each routine, so a small model's other "
            "calls are faster. A model's first call includes warming up."
        ),
    )


def _natural(track: str) -> tuple[bool, int, str]:
    return not track.startswith("Stage"), len(track), track


def _operators(call: Call, summary: Summary) -> Element:
    seconds: dict[str, float] = {}
    runs: Counter[str] = Counter()
    slowest: dict[str, tuple[float, str]] = {}
    untimed = set()
    for part, operators in call.operators.items():
        for operator in operators:
            name = operator.name
            if operator.seconds is None:
                untimed.add(name)
                continue
            seconds[name] = seconds.get(name, 0) + operator.seconds * call.runs[part]
            runs[name] += call.runs[part]
            slowest[name] = max(slowest.get(name, (0, "")), (operator.seconds, operator.operands))
    total, order = sum(seconds.values()), sorted(seconds, key=seconds.__getitem__, reverse=True)

    def row(label: Element | str, operands: str, names: Sequence[str]) -> list[Element | str]:
        own, count = sum(seconds[name] for name in names), sum(runs[name] for name in names)
        return [label, tag("code", operands), f"{count:,}", duration(own), share(own, total)]

    rows = [row(tag("code", n), slowest[n][1], [n]) for n in order[:_MOST_OPERATORS]]
    if rest := order[_MOST_OPERATORS:]:
        rows.append(row(f"{len(rest)} more", "", rest))
    notes = ["Each routine was replayed operator by operator, and counts as often as it ran."]
    if summary.backend == "inductor":
        notes.append("Compiled code merges element-wise operators, so there they cost less.")
    if untimed:
        notes.append(f"These may not run twice, so have no time: {', '.join(sorted(untimed))}.")
    notes += [f"{part.name} is left out ({reason})." for part, reason in call.failures.items()]
    heads = ("Operator", "Operands of the slowest", "Runs", "Total", "Share")
    return section(
        "operators", "Time by operator", table(heads, rows, range(2, 5)), note(" ".join(notes))
    )


def _memory_section(step: Step) -> Element:
    sizes = _memory.by_kind(step)
    rows = [(*use, size(n), share(n, sizes.total())) for use, n in sizes.most_common() if n]
    peaks = ", ".join(f"{size(n)} of {name}" for name, n in _memory.measured_peaks(step).items())
    parts = [
        table(("Kind", "Where", "Size", "Share"), rows, numbers=(2, 3)),
        note(f"Counted from the tensors' shapes. The whole process has peaked at {peaks}."),
    ]
    largest = heapq.nlargest(_MOST_TENSORS, _memory.stored_tensors(step), lambda t: t.spec.nbytes)
    if largest:
        tensors = [
            (tag("code", name), *use, str(list(spec.shape)), size(spec.nbytes))
            for name, use, spec in largest
        ]
        heads = ("Name", "Kind", "Where", "Shape", "Size")
        parts += [tag("h3", "The largest tensors"), table(heads, tensors, numbers=(3, 4))]
    return section("memory", "Memory", *parts)


def _hints(hints: Sequence[Hint]) -> Element:
    rows = [
        (tag("code", str(hint.name)), tag("code", str(hint.value)), hint.note or "For IPUs only.")
        for hint in hints
    ]
    content = table(("Setting", "Value", "Why"), rows) if rows else note("None was given.")
    return section("hints", "Hints with no effect", content)


def _graphs(executable: Executable) -> Element:
    graphs = [("The model, as captured", executable.program.graph)]
    graphs += [(routine.name, routine.graph) for routine in executable.transformed.routines]
    listings = []
    for name, graph in graphs:
        title = tag("summary", f"{name} ({len(graph.nodes):,} operators)")
        listings.append(tag("details", title, code(str(graph))))
    return section("graphs", "Graphs", *listings)
