"""The shared formats as filters, and tables as HTML."""

import re
from collections.abc import Mapping
from datetime import datetime
from html import escape
from typing import Any
from urllib.parse import urlencode

from django import template
from django.templatetags.static import static
from django.utils.safestring import SafeString, mark_safe

from dashboard.assets import PLOTLY_SCRIPT
from scheduler_app.models import LIVE, Experiment, JobRun, State
from scheduler_app.reports import formats
from scheduler_app.reports.run import results
from scheduler_app.reports.run.settings import arguments_of
from scheduler_app.reports.tables import Cell, Column, Row, Table
from scheduler_app.reports.text.page_wording import for_page
from scheduler_app.units import counted

register = template.Library()
for shared in ("size", "duration", "age", "number", "pairs", "percent", "plain", "one_line", "gist"):
    register.filter(shared, getattr(formats, shared))
register.filter(counted)
register.filter(for_page)

SHORT = 24  # characters; longer text may wrap, to two lines
KEY = re.compile(r"(^|[,:] )([\w./-]+=)")


@register.filter
def arguments(subject: Experiment | JobRun) -> str:
    return formats.one_line(arguments_of(subject))


@register.filter
def result_text(run: JobRun) -> str:
    return results.result_text(run, most=200)


@register.filter
def badge(state: str) -> SafeString:
    return mark_safe(_badge(state, formats.state_text(state)))


@register.filter
def moment(when: datetime | None) -> SafeString:
    """Shown in the browser's own time zone."""
    if when is None:
        return mark_safe(formats.UNKNOWN)
    return mark_safe(f'<local-time when="{when.isoformat()}">{formats.moment(when)}</local-time>')


@register.simple_tag
def refresh_seconds() -> int:
    """For a page about many runs, which has little to show anew while all have ended."""
    return 2 if JobRun.objects.filter(state__in=(State.PENDING, *LIVE)).exists() else 5


@register.simple_tag
def plotly_url() -> str:
    return static(PLOTLY_SCRIPT)


@register.simple_tag(takes_context=True)
def show_table(
    context: Any, table: Table, name: str, pick: bool = False, colours: Mapping[str, str] | None = None
) -> SafeString:
    """Written in Python, since a template takes ten times as long over a page's thousands of cells.

    `pick` adds a checkbox to each row, for the form that compares runs. `colours` marks rows by their id.
    """
    if not table.rows:
        return mark_safe(f'<p class="nothing">{escape(table.empty)}</p>')
    query = context["request"].GET.dict()
    head = "".join(_heading(column, query) for column in table.columns)
    families: list[list[Row]] = []
    for row in table.rows:
        if not row.branch:
            families.append([])
        families[-1].append(row)
    bodies = "".join(_family(rows, table.columns, pick, colours or {}) for rows in families)
    return mark_safe(
        f'<div class="scroll" tabindex="0" role="region" aria-label="{escape(name)}">'
        f"<table><thead><tr>{head}</tr></thead>{bodies}</table></div>"
    )


def _heading(column: Column, query: dict[str, str]) -> str:
    name = escape(column.name)
    style = _style(column)
    if not column.sort:
        return f"<th{style}>{name}</th>"
    order = {column.sort: "ascending", f"-{column.sort}": "descending"}.get(query.get("sort", ""))
    descend = order == "ascending" or (not order and column.sort.startswith(("last:", "highest:")))
    link = urlencode(query | {"sort": "-" * descend + column.sort, "page": 1})
    style += f' aria-sort="{order}"' if order else ""
    return f'<th{style}><a href="?{escape(link)}">{name}</a></th>'


def _family(rows: list[Row], columns: list[Column], pick: bool, colours: Mapping[str, str]) -> str:
    """A row and those that hang under it."""
    lines = []
    for row in rows:
        first, *others = row.cells
        label = escape(first.text)
        lead = [
            _pick(label, possible=first.id == first.text) if pick else "",
            f'<span class="branch">{row.branch}</span>' if row.branch else "",
            f'<span class="swatch" style="background:{colours[label]}"></span>' if label in colours else "",
            _content(first),
            _fold(label) if len(rows) > 1 and not row.branch else "",
        ]
        contents = zip(columns, ["".join(lead), *map(_content, others)], strict=True)
        cells = "".join(f"<td{_style(column)}>{content}</td>" for column, content in contents)
        lines.append(f'<tr data-key="{label}" class="{"hung" if row.branch else ""}">{cells}</tr>')
    return f'<tbody data-key="{escape(rows[0].cells[0].text)}">{"".join(lines)}</tbody>'


def _pick(label: str, *, possible: bool) -> str:
    box = f'type="checkbox" form="compare" name="runs" value="{label}" aria-label="Compare {label}"'
    return f"<input {box}{'' if possible else ' disabled'}>"


def _style(column: Column) -> str:
    names = ["numeric"] * column.numeric + ["minor"] * column.minor
    return f' class="{" ".join(names)}"' if names else ""


def _fold(label: str) -> str:
    return f'<input type="checkbox" class="fold" checked aria-label="Show the rows under {label}">'


def _content(cell: Cell) -> str:
    if isinstance(cell.value, datetime) and cell.text == formats.moment(cell.value):
        return moment(cell.value)
    if cell.state:
        return _badge(cell.state, cell.text)
    whole = for_page(cell.text)
    text = escape(whole if len(whole) <= 400 else whole[:400] + "…")
    if cell.id:
        text = f'<a href="/runs/{escape(cell.id)}/{escape(cell.query and "?" + cell.query)}">{text}</a>'
    if isinstance(cell.value, dict):
        text = KEY.sub(r'\1<span class="muted">\2</span>', text)
    if len(cell.text) <= SHORT:
        return text
    return f'<div title="{escape(whole[:2000])}">{text}</div>'


def _badge(state: str, text: str) -> str:
    return f'<span class="badge" data-state="{escape(state)}">{escape(text)}</span>'
