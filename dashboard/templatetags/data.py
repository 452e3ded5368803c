from django import template

from scheduler_app.reports.run.data_sending import data_lines, sending_of

register = template.Library()
register.filter(data_lines)
register.filter(sending_of)
