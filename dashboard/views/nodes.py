from dataclasses import replace

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from dashboard.downloads import Download, csv_download
from dashboard.views.common import explains_refusals
from scheduler_app.reports.tables import gpus_table, monitor_table, nodes_table


@explains_refusals
def nodes_page(request: HttpRequest) -> HttpResponse | Download:
    tables = {
        "nodes": replace(nodes_table(staff=request.user.is_staff), empty="No machines yet."),
        "monitor": monitor_table(),
        "gpus": gpus_table(),
    }
    if (name := request.GET.get("csv", "")) in tables:
        return csv_download(tables[name], name)
    return render(request, "nodes.html", tables)
