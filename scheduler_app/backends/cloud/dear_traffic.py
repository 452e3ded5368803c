"""Notices when a live run's traffic costs a good share of what its machines do."""

from scheduler_app.backends.cloud.rentals import RunRentals
from scheduler_app.models import Round, State

DEAR_SHARE = 0.5
LOOKS_IN_A_ROW = 3  # A download passes sooner.


def traffic_warning(rentals: RunRentals) -> str | None:
    """By the machines' last readings. None while a worker is starting, since that downloads much."""
    held = rentals.held()
    machines = sum(rental.hourly for rental in held)
    traffic = sum(rental.traffic_hourly for rental in held)
    if traffic <= DEAR_SHARE * machines:
        return None
    latest = Round.objects.filter(run_id=rentals.lease.run_id, survivors__gt=0).last()
    if not latest or rentals.workers().filter(ended_at=None).exclude(state=State.RUNNING).exists():
        return None
    steps = round(latest.steps / latest.survivors)
    longer = "twice the round-seconds" if rentals.wanted.round_seconds else f"local-steps {2 * steps}"
    return (
        f"Traffic costs ${traffic:.2f} an hour, beside ${machines:.2f} for the machines. A round has "
        f"{steps:,} steps: {longer} would halve the weights' traffic, though longer rounds train less well. "
        "Or rent machines with free traffic: `offers` has its price as $/TB."
    )
