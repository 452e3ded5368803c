from typing import Any

from django.http import HttpRequest
from ninja import Query, Router

from dashboard.api import schemas
from dashboard.api.schemas import or_refusal
from scheduler_app.reports.compare.choosing import LEFT_OUT, choose_runs
from scheduler_app.reports.compare.comparison import Comparison
from scheduler_app.reports.compare.reaching import Question

router = Router()


@router.get("/compare", response=or_refusal(schemas.Comparison))
def compare(
    request: HttpRequest,
    runs: str = Query(..., description="Ids with commas between them, such as `7,8.2`"),
    metric: str = Query("", description="By default, the one that ranks them"),
    level: str = Query("", description="A number. By default, the best that all reached"),
    against: str = Query("", description="By default, the first run with the fewest workers"),
    better: str = Query("", description="`higher` or `lower`. By default, as the metric's name suggests"),
) -> Any:
    """The steps, seconds and dollars that each run took to reach a level of a metric."""
    chosen = choose_runs([runs])
    chosen.check()
    document = Comparison(chosen.runs, Question(metric, level, against, better)).document()
    document["caveats"] += [LEFT_OUT] * chosen.left_out
    return document
