"""The meter and the budget. Whatever is not known is counted against us."""

from scheduler_app.actions.renting import teardown_seconds
from scheduler_app.backends.cloud.budget import spent
from scheduler_app.backends.cloud.vast.aboard import watchdog_delay
from scheduler_app.backends.cloud.vast.offers import IMAGE_GB
from scheduler_app.backends.cloud.vast.rows import Instance
from scheduler_app.models import Experiment, Rental

PRICE_TOLERANCE = 0.001  # USD an hour; the service rounds


def meter(rental: Rental, listed: Instance | None, now: float) -> None:
    """Charges for the time since it was last listed. `listed` is None if it is gone."""
    before = Instance.model_validate(rental.listed) if rental.listed else None
    end = now if listed else rental.destroyed_at or now
    elapsed = max(0.0, end - rental.metered_at)
    # After an absence, one that no longer runs has run until its watchdog fired at the latest.
    bounded = min(elapsed, _seconds_until_watchdog(rental))
    was_halted = before and not before.bills_gpu and not before.loading
    if listed and listed.bills_gpu:
        running = elapsed
    else:
        running = 0.0 if was_halted or (listed and listed.loading) else bounded
    stored = elapsed if listed or was_halted else bounded
    pulls_image = listed and not before and not listed.hopeless()
    image = IMAGE_GB * rental.down_price if pulls_image else 0.0
    rental.charge(
        (running * (rental.hourly - rental.disk_hourly) + stored * rental.disk_hourly) / 3600 + image
    )
    rental.metered_at = now


def meter_traffic(rental: Rental, down: int, up: int, now: float) -> None:
    """From the instance's own counters, which also see what the job downloads and which restart with it."""
    since = (
        (0, 0) if down < rental.bytes_down or up < rental.bytes_up else (rental.bytes_down, rental.bytes_up)
    )
    usd = ((down - since[0]) * rental.down_price + (up - since[1]) * rental.up_price) / 1e9
    rental.charge(usd)
    rental.traffic_hourly = usd * 3600 / max(1.0, now - (rental.fed_at or rental.asked_at))
    rental.bytes_down, rental.bytes_up = down, up


def budget(experiment_id: int) -> float:
    """Read afresh: resuming one run of a set may raise it for all."""
    return float(Experiment.objects.get(pk=experiment_id).settings["budget"])


def headroom(experiment_id: int) -> float:
    """What would be left of the budget if this coordinator vanished now."""
    rentals = list(Rental.objects.open().filter(experiment_id=experiment_id))
    teardown = teardown_seconds(len(rentals))
    to_come = sum(
        each.hourly * (_seconds_until_watchdog(each) + teardown) / 3600
        + each.traffic_hourly * teardown / 3600
        + (0.0 if each.listed else IMAGE_GB * each.down_price)
        for each in rentals
    )
    return budget(experiment_id) - spent(experiment_id) - to_come


def _seconds_until_watchdog(rental: Rental) -> float:
    return max(0.0, (rental.fed_at or 0) - rental.metered_at) + watchdog_delay(rental.orphan_timeout)
