"""Offers, and the machines that were rented."""

from collections.abc import Iterable
from datetime import UTC, datetime

from scheduler_app.backends.cloud.budget import silent_seconds, unconfirmed_usd
from scheduler_app.backends.cloud.provider import Offer
from scheduler_app.backends.cloud.registry import get_provider
from scheduler_app.models import Rental, State
from scheduler_app.models.rentals import Phase
from scheduler_app.reports.formats import UNKNOWN, duration, moment, symbol
from scheduler_app.reports.money.costs import cost_text
from scheduler_app.reports.tables.table import Cell, Column, Row, Table, text_cell, to_csv, value_cell

LIKE = {
    Phase.READY: State.RUNNING,
    Phase.WAITING: State.PENDING,
    Phase.GONE: State.CREATED,
    Phase.RELEASING: State.KILLED,
    Phase.STRAY: State.FAILED,
}


def offers_table(offers: Iterable[Offer]) -> Table:
    figures = ("VRAM", "$/H", "ALL-IN", "SPEED", "SPEED/$", "$/TB ↓↑", "MBIT/S ↓↑", "RELIAB", "CUDA")
    columns = [
        Column("OFFER"),
        Column("GPU"),
        *(Column(name, numeric=True) for name in figures),
        Column("IN"),
    ]
    return Table(columns, [Row(_offer_cells(offer)) for offer in offers])


def offers_csv(offers: Iterable[Offer]) -> str:
    """The speeds come last, for readers that count the columns which were there before them."""
    table = offers_table(offers)
    order = sorted(range(len(table.columns)), key=lambda at: table.columns[at].name.startswith("SPEED"))
    rows = [Row([row.cells[at] for at in order]) for row in table.rows]
    return to_csv(Table([table.columns[at] for at in order], rows))


def _offer_cells(offer: Offer) -> list[Cell]:
    def score(value: float) -> str:
        return f"{'~' * offer.speed_is_guessed}{value:.0f}" if value else UNKNOWN

    return [
        value_cell(offer.id, str),
        text_cell(offer.gpus),
        value_cell(offer.gpu_memory, "{:.0f}GB".format),
        value_cell(offer.hourly, "{:.3f}".format),
        value_cell(offer.all_in, "{:.3f}".format),
        value_cell(offer.speed, score),
        value_cell(offer.speed_per_dollar, score),
        text_cell(f"{offer.down_price * 1000:.0f}/{offer.up_price * 1000:.0f}"),
        text_cell(f"{offer.down_speed:.0f}/{offer.up_speed:.0f}"),
        value_cell(offer.reliability, "{:.1%}".format),
        value_cell(offer.cuda, "{:.1f}".format),
        text_cell(offer.country),
    ]


def rentals_table(rentals: Iterable[Rental]) -> Table:
    columns = [
        *map(Column, ("NODE", "STATE", "INSTANCE", "MACHINE")),
        *(Column(name, numeric=True) for name in ("PRICE", "COST")),
        Column("NOTE", wide=True),
    ]
    rows = [
        Row(
            [
                text_cell(str(rental)),
                phase_cell(rental),
                text_cell(str(rental.instance_id or "")),
                text_cell(rental.description),
                value_cell(rental.hourly, "${:.3f}/h".format),
                cost_cell(rental.cost_usd, unconfirmed_usd(rental)),
                text_cell(rental_note(rental)),
            ]
        )
        for rental in rentals
    ]
    return Table(columns, rows, "Nothing is rented.")


def cost_cell(metered: float, assumed: float) -> Cell:
    return Cell(cost_text(metered, assumed), metered + assumed)


def phase_cell(rental: Rental) -> Cell:
    like = LIKE.get(Phase(rental.phase), State.BUILDING)
    return Cell(f"{symbol(like)} {rental.phase}", rental.phase, state=str(like))


def rental_note(rental: Rental) -> str:
    if rental.waits_until:
        return f"until {moment(datetime.fromtimestamp(rental.waits_until, UTC))} {rental.problem}".strip()
    if silent_seconds(rental) and not rental.problem and rental.phase != Phase.STRAY:
        return f"unconfirmed by {get_provider().name} for {duration(silent_seconds(rental))}"
    listed = None if rental.phase == Phase.READY else get_provider().read_instance(rental.listed)
    return rental.problem or rental.reason or (listed.status_text if listed else "")
