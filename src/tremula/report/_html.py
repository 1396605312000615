"""Builds HTML as a tree, so that text can never become markup."""

from collections.abc import Collection, Iterable, Sequence
from xml.etree.ElementTree import Element

Content = Element | str


def tag(name: str, /, *children: Content, **attributes: str) -> Element:
    """A trailing underscore leaves an attribute's name, and other underscores become hyphens."""
    element = Element(name, {k.rstrip("_").replace("_", "-"): v for k, v in attributes.items()})
    for child in children:
        if not isinstance(child, str):
            element.append(child)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + child
        else:
            element.text = (element.text or "") + child
    return element


def section(identifier: str, title: str, *children: Content) -> Element:
    return tag("section", tag("h2", title), *children, id=identifier)


def note(text: str) -> Element:
    return tag("p", text, class_="note")


def table(
    heads: Sequence[str], rows: Iterable[Sequence[Content]], numbers: Collection[int] = ()
) -> Element:
    """``numbers`` are the columns to align right."""

    def line(name: str, cells: Sequence[Content]) -> Element:
        styles = ({"class_": "number"} if i in numbers else {} for i in range(len(cells)))
        return tag("tr", *(tag(name, c, **style) for c, style in zip(cells, styles, strict=True)))

    body = tag("tbody", *(line("td", row) for row in rows))
    return tag("div", tag("table", tag("thead", line("th", heads)), body), class_="scroll")


def share(part: float, whole: float) -> Element:
    percent = 100 * part / whole if whole else 0
    bar = tag("span", tag("i", style=f"width:{percent:.1f}%"), class_="bar")
    return tag("span", bar, tag("span", f"{percent:.1f}%"), class_="share")


def duration(seconds: float) -> str:
    for unit, scale in (("s", 1), ("ms", 1e-3)):
        if seconds >= scale:
            return f"{seconds / scale:,.2f} {unit}"
    return f"{seconds * 1e6:.1f} \N{MICRO SIGN}s"


def size(nbytes: int) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if nbytes >= scale:
            return f"{nbytes / scale:,.1f} {unit}"
    return f"{nbytes} B"


def code(text: str, most_lines: int = 1000) -> Element:
    lines = text.splitlines()
    if len(lines) > most_lines:
        lines[most_lines:] = [f"... and {len(lines) - most_lines:,} more lines"]
    return tag("pre", "\n".join(lines))
