"""Few messages for many runs: one when an experiment ends, and one for a set's first failure."""

from collections import Counter
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from django.conf import settings
from django.db import transaction
from django.utils import timezone

from scheduler_app.models import ENDED, Ending, Experiment, JobRun, State
from scheduler_app.models.locks import lock
from scheduler_app.notify.channels import channels_set_up
from scheduler_app.notify.outbox import post
from scheduler_app.reports.exports.json_document import experiment_heading
from scheduler_app.reports.formats import duration, gist, one_line, pairs, plain, usd
from scheduler_app.reports.money.waits import keeping_advice, waits_of
from scheduler_app.reports.run.clock import total_seconds
from scheduler_app.reports.run.results import model_caveat, model_round, result_of, result_round, result_text
from scheduler_app.reports.tables.ranking import Ranking
from scheduler_app.units import counted

STALE = timedelta(days=7)
MOST_AT_ONCE = 5  # More messages than this become one digest.
LISTED = 20  # A message lists this many runs, and a digest as many experiments.
MESSAGE_END = 3000  # The last characters are kept, since a traceback ends with what matters.


@dataclass(frozen=True)
class Notice:
    subject: str
    body: str
    data: dict[str, Any]
    owner_address: str


def announce_endings() -> None:
    if not Ending.objects.exists():
        return
    ended = Ending.objects.filter(run__experiment__state__in=ENDED)
    if (stale := ended.filter(run__experiment__ended_at__lt=timezone.now() - STALE)).exists():
        stale.delete()
    warned = Ending.objects.filter(told=True).values("run__experiment")
    failures = Ending.objects.filter(state=State.FAILED).exclude(run__experiment__in=warned)
    if not channels_set_up() or not (due := ended | failures).exists():
        return
    with transaction.atomic():
        experiments = lock(Experiment.objects.filter(pk__in=due.values("run__experiment")))
        still_due = set(due.values_list("run__experiment", flat=True))  # Another process may have been first.
        notices = [
            notice
            for experiment in experiments
            if experiment.pk in still_due and (notice := _take_notice(experiment))
        ]
        if len(notices) > MOST_AT_ONCE:
            _post_digest(notices)
        else:
            for notice in notices:
                post(notice.subject, notice.body, notice.data, also_to=[notice.owner_address])


def _take_notice(experiment: Experiment) -> Notice | None:
    endings = Ending.objects.filter(run__experiment=experiment)
    wanted = settings.ROUNDHOUSE_NOTIFY_ON
    if experiment.state in ENDED:
        states = set(endings.values_list("state", flat=True))
        endings.delete()
        return _ended(experiment) if states.intersection(wanted) else None
    first = endings.filter(state=State.FAILED).earliest("pk")
    endings.filter(pk=first.pk).update(told=True)
    return _first_failure(experiment, first) if State.FAILED in wanted else None


def _ended(experiment: Experiment) -> Notice:
    counts = Counter(experiment.runs.values_list("state", flat=True))
    # FAILED sorts first, so failures are always listed.
    runs = list(experiment.runs.order_by("state", "number")[:LISTED])
    best = None
    if experiment.is_set:
        outcome = "ended: " + ", ".join(f"{counts[state]:,} {state}" for state in ENDED if counts[state])
        lines = [_line(run) for run in runs]
        if experiment.run_count > LISTED:
            lines.append(f"and {experiment.run_count - LISTED:,} more")
        ranking = Ranking.of(experiment)
        best = ranking.document(*ranking.best) if ranking.best else None
        if ranking.outcome:
            lines += ["", one_line(f"Best by {ranking}: {ranking.outcome}")[:500]]
    else:
        outcome = _outcome(runs[0])
        lines = _details(runs[0])
    if waiting := waits_of(experiment):
        lines += ["", *(f"Still billing: {wait}" for wait in waiting)]
    elif advice := keeping_advice(runs[0]):
        lines += ["", advice]
    more = {"counts": dict(counts), "best": best, "waiting": [wait.document() for wait in waiting]}
    return _notice(experiment, "experiment.ended", f"{experiment} {outcome}", lines, runs, **more)


def _first_failure(experiment: Experiment, ending: Ending) -> Notice:
    run = ending.run  # Show the run as it was when it failed, since it may have been resumed.
    run.state = ending.state
    run.reason = ending.reason
    run.message = ending.message
    lines = _details(run)
    if experiment.is_set:
        lines += ["", "The set goes on. The next message comes when all of it has ended."]
    return _notice(experiment, "run.failed", f"{run} {_outcome(run)}", lines, [run])


def _notice(
    experiment: Experiment, event: str, headline: str, lines: list[str], runs: list[JobRun], **more: Any
) -> Notice:
    url = f"{settings.ROUNDHOUSE_URL}/experiments/{experiment}/" if settings.ROUNDHOUSE_URL else None
    body = "\n".join([*lines, "", url or f"For more: roundhouse status {experiment}"])
    documents = [_document(run) for run in runs]
    data = {"event": event, "url": url, "experiment": experiment_heading(experiment), "runs": documents}
    owner = experiment.owner
    address = owner.email if owner and owner.is_active else ""
    return Notice(f"{one_line(experiment.name)} {headline}", body, data | more, address)


def _post_digest(notices: list[Notice]) -> None:
    lines = [notice.subject for notice in reversed(notices[-LISTED:])]
    if len(notices) > LISTED:
        lines.append(f"and {len(notices) - LISTED:,} earlier ones")
    data = {"event": "digest", "count": len(notices), "items": [notice.data for notice in notices[-LISTED:]]}
    owners = [notice.owner_address for notice in notices]
    post(f"News of {counted(len(notices), 'experiment')}", "\n".join(lines), data, also_to=owners)


def _outcome(run: JobRun) -> str:
    return f"{run.state} ({run.reason})" if run.reason else run.state


def _line(run: JobRun) -> str:
    ending = result_text(run, most=180) if run.state == State.FINISHED else gist(run.message)
    return "  ".join(filter(None, [run.label, _outcome(run), pairs(run.params)[:200], ending[:200]]))


def _details(run: JobRun) -> list[str]:
    took = total_seconds(run)
    done, total, unit = run.extent
    facts = {
        f"{unit.title()}s": f"{done} of {total}" if total else done,
        "Time": took and duration(took),
        "Params": pairs(run.params)[:500],
        "Result": result_text(run, most=500),
        "Cost": run.cost_usd and usd(run.cost_usd),
    }
    lines = [f"{name}: {value}" for name, value in facts.items() if value]
    lines += filter(None, [model_caveat(run)])
    return [*lines, "", plain(run.message)[-MESSAGE_END:].rstrip()] if run.message else lines


def _document(run: JobRun) -> dict[str, Any]:
    return {
        "id": run.label,
        "state": run.state,
        "reason": run.reason or None,
        "message": run.message[-MESSAGE_END:],
        "params": run.params,
        "result": result_of(run),
        "result_round": result_round(run),
        "model_round": model_round(run),
        "cost_usd": run.cost_usd,
    }
