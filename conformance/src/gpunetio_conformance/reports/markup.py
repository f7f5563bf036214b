"""The parts of an HTML page with no script and no outside resource.

It is built as a tree, so no string can become markup."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from gpunetio_conformance.text import printable

Content = Element | str
POLICY = {"http-equiv": "Content-Security-Policy", "content": "default-src 'none'; style-src 'unsafe-inline'"}


def document(title: str, *body: Element) -> str:
    head = tag(
        "head",
        Element("meta", charset="utf-8"),
        Element("meta", POLICY),
        Element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("style", Path(__file__).with_name("page.css").read_text()),
    )
    page = Element("html", lang="en")
    page.extend([head, tag("body", *body)])
    return "<!doctype html>\n" + printable(tostring(page, "unicode", method="html"))


def lines(values: Mapping[str, object]) -> str:
    return "\n".join(f"{name}: {value}" for name, value in values.items())


def status(word: str) -> Element:
    return tag("b", word, kind=word)


def section(title: str, parts: Iterable[Element]) -> list[Element]:
    found = list(parts)
    return [tag("section", tag("h2", title), *found)] if found else []


def folded(summary: str, content: Element) -> Element:
    return tag("details", tag("summary", summary), content)


def pairs(values: Mapping[str, Content]) -> Element:
    shown = {name: value for name, value in values.items() if value != ""}
    return tag("dl", *(part for name, value in shown.items() for part in (tag("dt", name), tag("dd", value))))


def table(headings: list[str], rows: Iterable[Iterable[Content]], kind: str = "") -> Element:
    top = [tag("tr", *(tag("th", heading) for heading in headings))] if headings else []
    return tag("table", *top, *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows), kind=kind)


def tag(name: str, *contents: Content, kind: str = "") -> Element:
    element = Element(name, {"class": kind} if kind else {})
    for content in contents:
        if not isinstance(content, str):
            element.append(content)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + content
        else:
            element.text = (element.text or "") + content
    return element
