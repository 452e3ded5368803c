from typing import Any

from django import template

from dashboard.accounts import rules
from scheduler_app.models import Board, Experiment
from scheduler_app.reports.event_files import has_tensorboard

register = template.Library()


@register.inclusion_tag("parts/tensorboard.html", takes_context=True)
def tensorboard(context: template.Context, experiment: Experiment, label: object) -> dict[str, Any]:
    """`label` is the id of the page to come back to."""
    return {
        "label": label,
        "url": Board.url_of(experiment),
        "installed": has_tensorboard(),
        "can_change": rules.can_change(context["user"], experiment),
    }
