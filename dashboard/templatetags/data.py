from django import template

from scheduler_app.reports.data import data_lines, sending_of

register = template.Library()
register.filter(data_lines)
register.filter(sending_of)
