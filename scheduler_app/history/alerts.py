"""One message for each batch that has regressions or failed cases."""

from datetime import timedelta
from typing import Any

from django.conf import settings
from django.db import transaction
from django.db.models import Q
from django.template.loader import render_to_string
from django.utils import timezone

from scheduler_app.history import wording
from scheduler_app.history.metrics import amount
from scheduler_app.history.runs import unrecorded
from scheduler_app.models import ENDED, State
from scheduler_app.models.history import Batch, Case, Outcome, Result
from scheduler_app.models.locks import lock_key
from scheduler_app.notify import post
from scheduler_app.notify.channels import channels_set_up
from scheduler_app.notify.endings import STALE
from scheduler_app.reports.formats import gist
from scheduler_app.units import counted

LISTED = 100  # A message lists this many regressions, and as many failures.
ABANDONED = timedelta(hours=1)  # An import that has stored nothing for this long is taken to have died.


def announce() -> None:
    untold = Case.objects.filter(untold=True)
    if not untold.exists():
        return
    now = timezone.now()
    running = Q(experiment__isnull=False) & ~Q(experiment__state__in=ENDED)
    busy = running | Q(importing=True, updated_at__gt=now - ABANDONED)
    complete = Batch.objects.filter(pk__in=untold.values("batch")).exclude(busy)
    if stale := list(complete.filter(updated_at__lt=now - STALE)):
        untold.filter(batch__in=stale).update(untold=False)
    for batch in complete.order_by("pk") if channels_set_up() else ():
        if not unrecorded().filter(experiment=batch.experiment_id).exists():
            _announce(batch)


@transaction.atomic
def _announce(batch: Batch) -> None:
    lock_key("history")  # Of two processes, the second then finds nothing untold.
    cases = Case.objects.filter(batch=batch, untold=True)
    alerts = list(Result.objects.bad_news().filter(case__in=cases).in_full().order_by("id"))
    cases.update(untold=False)
    if alerts:
        _post(batch, alerts)


def _post(batch: Batch, alerts: list[Result]) -> None:
    regressions = [alert for alert in alerts if alert.verdict == Outcome.REGRESSION]
    regressions.sort(key=lambda alert: -abs(wording.regression_document(alert).get("change", 0)))
    failures = [
        {"name": str(alert.case), "what": str(alert.series), "reason": alert.failure, "url": _url(alert.case)}
        for alert in alerts
        if alert.verdict == Outcome.FAILED
    ]
    experiment = batch.experiment
    for run in experiment.runs.filter(state=State.FAILED) if experiment else ():
        failures.append(
            {"name": f"run {run}", "what": run.reason, "reason": gist(run.message)[:200], "url": ""}
        )

    counts = {"regression": len(regressions), "failed case": len(failures)}
    subject = f"{batch.title}: " + " and ".join(counted(n, noun) for noun, n in counts.items() if n)
    first, *others = ({*wording.short_facts(alert.case).items()} for alert in alerts)
    url = settings.ROUNDHOUSE_URL and f"{settings.ROUNDHOUSE_URL}/history/"
    context = {
        "subject": subject,
        "regressions": [_row(result) for result in regressions[:LISTED]],
        "failures": failures[:LISTED],
        "more": sum(max(0, count - LISTED) for count in counts.values()),
        "facts": sorted(first.intersection(*others)),
        "url": url,
    }
    data = {
        "event": "history.alert",
        "batch": batch.title,
        "url": url or None,
        "counts": {"regressions": len(regressions), "failed": len(failures)},
        "regressions": [wording.regression_document(result) for result in regressions[:LISTED]],
        "failed": failures[:LISTED],
    }
    owner = experiment.owner if experiment else None
    post(
        subject,
        render_to_string("history/alert.txt", context).strip(),
        data,
        html=render_to_string("history/alert.html", context),
        also_to=[owner.email] if owner and owner.is_active else [],
    )


def _row(result: Result) -> dict[str, Any]:
    bases = [
        f"{wording.signed(comparison['change'])} from {name} {amount(comparison['base'])}"
        for name in wording.BASES
        if (comparison := result.comparisons.get(name))
    ]
    return {
        "sentence": wording.sentence(result),
        "series": result.series,
        "case": result.case,
        "value": amount(result.value, result.series.unit),
        "bases": bases,
        "changed": ", ".join(wording.changed_before(result)),
        "url": _url(result.series),
    }


def _url(subject: Any) -> str:
    path = subject.get_absolute_url()
    return settings.ROUNDHOUSE_URL + path if settings.ROUNDHOUSE_URL and path else ""
