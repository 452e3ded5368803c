from typing import Any

from django.http import HttpRequest
from ninja import Query, Router

from dashboard.accounts import rules
from dashboard.accounts.views import signed_in_user
from dashboard.api import schemas
from dashboard.api.schemas import or_refusal
from scheduler_app import __version__
from scheduler_app.models import Node, Rental
from scheduler_app.reports.exports.ray_train import train_runs
from scheduler_app.reports.tables import nodes_table

router = Router()


@router.get("/server", response=or_refusal(schemas.Server))
def server(request: HttpRequest) -> Any:
    user = signed_in_user(request)
    return {"version": __version__, "user": user.username, "role": rules.assigned(user)["role"]}


@router.get("/nodes", response=or_refusal(schemas.Nodes))
def nodes(request: HttpRequest) -> Any:
    """The machines. How to reach them is only in the admin."""
    table = nodes_table()
    headings = [column.name for column in table.columns]
    cells = {row.cells[0].value: dict(zip(headings, row.cells, strict=True)) for row in table.rows}
    found = Node.objects.filter(name__in=cells).order_by("name")
    rentals = {rental.node_id: rental for rental in Rental.objects.open()}
    return {
        "nodes": [
            {
                "name": node.name,
                "backend": node.backend,
                "state": cells[node.name]["STATE"].value,
                "enabled": node.enabled,
                "slots": node.slots,
                "slots_taken": cells[node.name]["SLOTS"].value,
                "facts": node.known,
                "problem": node.problem_for(staff=request.user.is_staff),
                "checked_at": node.checked_at and node.checked_at.timestamp(),
                "hourly_usd": rentals[node.pk].hourly if node.pk in rentals else None,
                "waits_until": rentals[node.pk].waits_until if node.pk in rentals else None,
            }
            for node in found
        ]
    }


@router.get("/train/v2/runs", response=or_refusal(dict[str, Any]))
def ray_train_runs(
    request: HttpRequest, offset: int = Query(0, ge=0, lt=2**31), limit: int = Query(1000, ge=1, le=10_000)
) -> Any:
    """Runs, newest first, as Ray Train's `TrainRunsResponse`."""
    return train_runs(offset=offset, limit=limit)
