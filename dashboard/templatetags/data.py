from django import template

from scheduler_app.models import Job
from scheduler_app.reports.run.data_sending import data_lines, sending_of
from scheduler_app.spec.contents import summary_of

register = template.Library()
register.filter(data_lines)
register.filter(sending_of)


@register.filter
def contents_of(job: Job) -> dict[str, str]:
    return summary_of(job.outline.contents, job.outline.layout)
