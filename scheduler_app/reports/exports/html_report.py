"""A run's report as one HTML file that opens offline."""

import json
from pathlib import Path

from django.contrib.staticfiles.finders import find
from django.template.loader import render_to_string
from plotly.io import to_html

from scheduler_app.models import JobRun
from scheduler_app.reports.figures.curves import curve_figure
from scheduler_app.reports.figures.step_curves import ShownCurve, shown_curves, step_figure
from scheduler_app.reports.figures.style import Figure
from scheduler_app.reports.figures.timeline import timeline_figure
from scheduler_app.reports.formats import moment, number, one_line, pairs, plain, state_text
from scheduler_app.reports.run.axes import Axis
from scheduler_app.reports.run.breakdown import breakdown
from scheduler_app.reports.run.clock import Clock
from scheduler_app.reports.run.losses import losses_of
from scheduler_app.reports.run.results import model_caveat, result_text
from scheduler_app.reports.run.settings import settings_of
from scheduler_app.reports.run.tiles import tiles
from scheduler_app.reports.text.event_log import event_line

MOST_ROUNDS = 500
MOST_CURVES = 60
MOST_EVENTS = 20_000
CURVE_PIXELS = 230


def render_html(run: JobRun) -> str:
    curves = shown_curves(run)
    timeline = timeline_figure(run, MOST_ROUNDS)
    skipped = max(0, run.last_seq - MOST_EVENTS)
    clock = Clock.of(run)
    facts = {
        "Project": one_line(run.experiment.project.name),
        "Started": moment(run.started_at),
        "Ended": moment(run.ended_at),
        "Parameters": pairs(run.params),
        "Result": result_text(run),
    }
    context = {
        "run": run,
        "name": one_line(run.experiment.name),
        "state": state_text(run.state),
        "message": plain(run.message),
        "facts": [(label, text) for label, text in facts.items() if text],
        "model_caveat": model_caveat(run),
        "losses": losses_of(run),
        "settings": {
            title: [(one_line(name), number(value)) for name, value in values]
            for title, values in settings_of(run).items()
        },
        "tiles": tiles(run),
        "breakdown": breakdown(run),
        "rounds": timeline["layout"].get("meta"),
        "timeline": _embedded_timeline(timeline),
        "curves": [(one_line(curve.name), _embedded(_by_step(run, curve))) for curve in curves[:MOST_CURVES]],
        "curves_left_out": len(curves[MOST_CURVES:]),
        "events_left_out": skipped,
        "log": "\n".join(event_line(event, clock) for event in run.events.filter(seq__gt=skipped)),
        "headings_script": Path(str(find("roundhouse/headings.js"))).read_text(encoding="utf-8"),
    }
    return render_to_string("report.html", context)


def _by_step(run: JobRun, curve: ShownCurve) -> Figure:
    return step_figure(run, curve.name) if curve.has_steps else curve_figure([run], curve.name, Axis.STEP)


def _embedded_timeline(timeline: Figure) -> str:
    """It comes first, so it brings plotly.js. The template's `openTimeline` zooms and resizes it."""
    config = timeline["config"] | {"responsive": False}
    script = f"openTimeline('{{plot_id}}', {json.dumps(config)})"
    return _embedded(timeline | {"config": config}, include_plotlyjs=True, post_script=script)


def _embedded(figure: Figure, *, include_plotlyjs: bool = False, post_script: str | None = None) -> str:
    return to_html(
        figure,
        config=figure["config"],
        include_plotlyjs=include_plotlyjs,
        post_script=post_script,
        default_height=CURVE_PIXELS,
        full_html=False,
        validate=False,  # it was checked when it was built
    )
