"""Draws the pipeline: the schedule as planned, and a call as measured."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element

from tremula.report._html import code, duration, note, section, tag
from tremula.report._timing import Call
from tremula.transforms.pipelining import unrolled
from tremula.transforms.schedule import Role, Run, walk
from tremula.transforms.scheduling import role_of
from tremula.transforms.step import Step

_MOST_TICKS, _MOST_BOXES = 40, 200
_NARROWEST_LABEL = 0.012
_COLOURS = {"forward and backward": "both", "whole step": "both"}


class _Box(NamedTuple):
    role: Role
    number: int
    start: float
    length: float
    detail: str


def timeline(step: Step, call: Call | None) -> Element:
    parts = _measured(step, call) if call and call.spans else []
    if len(step.stages) > 1:
        parts += _planned(step)
    listing = tag("details", tag("summary", "The schedule"), code(str(step.schedule)))
    return section("timeline", "Timeline", *parts or [note("No call has been measured.")], listing)


def _measured(step: Step, call: Call) -> list[Element]:
    per_round = sum(times for action, times in walk(step.schedule.body) if isinstance(action, Run))
    rounds = min(step.schedule.rounds, max(40 // per_round, 1))
    shown = per_round * rounds + (step.input_check is not None)
    spans = call.spans[: min(shown, _MOST_BOXES)]
    origin, end = spans[0].start, spans[-1].start + spans[-1].seconds
    boxes = [
        _Box(part.role, row, start - origin, seconds, f"{part.name}, {duration(seconds)}")
        for part, row, start, seconds in spans
    ]
    runs = sum(call.runs.values())
    extent = (
        "The last measured call"
        if len(spans) == runs
        else (f"The first {len(spans)} of the last measured call's {runs:,} runs")
    )
    return [
        tag("h3", "As measured"),
        *_chart(boxes, end - origin, duration(end - origin)),
        note(
            f"{extent}. Numbers count chunks: the micro-batches that run as one computation. "
            "While they are measured, stages take turns, even on different devices."
        ),
    ]


def _planned(step: Step) -> list[Element]:
    order = list(itertools.islice(unrolled(step.periods), _MOST_TICKS))
    boxes = []
    for number, tick in enumerate(order):
        for stage, passes in itertools.groupby(tick, lambda one: one.stage):
            busy = [one for one in passes if step.stages[stage][one.backward]]
            for place, one in enumerate(busy):
                start, length = number + place / len(busy), 1 / len(busy)
                boxes.append(_Box(role_of(step, one), one.chunk, start, length, f"tick {number}"))
    manner = "work on different chunks in one tick" if step.overlap else "take each chunk in turn"
    return [
        tag("h3", "As scheduled"),
        *_chart(boxes, len(order), f"{len(order)} ticks"),
        note(f"The stages {manner}. At most the first {_MOST_TICKS} ticks are shown."),
    ]


def _chart(boxes: Sequence[_Box], total: float, end: str) -> list[Element]:
    cells = []
    for track in dict.fromkeys(box.role.track for box in boxes):
        own = [_draw(box, total) for box in boxes if box.role.track == track]
        cells += [tag("span", track), tag("div", *own, class_="lane")]
    cells += [tag("span"), tag("div", tag("span", "0"), tag("span", end), class_="axis")]
    legend = (
        tag("span", tag("b", class_=_COLOURS.get(work, work)), work)
        for work in dict.fromkeys(box.role.work for box in boxes)
    )
    return [
        tag("div", tag("div", *cells, class_="lanes"), class_="scroll"),
        tag("div", *legend, class_="legend"),
    ]


def _draw(box: _Box, total: float) -> Element:
    label, width = str(box.number), box.length / total
    return tag(
        "b",
        label if width >= _NARROWEST_LABEL * len(label) else "",
        class_=_COLOURS.get(box.role.work, box.role.work),
        style=f"left:{box.start / total:.3%};width:{width:.3%}",
        title=f"{box.role.work} {label}: {box.detail}",
    )
