"""Offers, and the machines that were rented."""

from collections.abc import Iterable

from scheduler_app.backends.cloud.vast.offers import Priced
from scheduler_app.models import Rental, State
from scheduler_app.models.rentals import Phase
from scheduler_app.reports.costs import cost_text
from scheduler_app.reports.formats import duration, symbol
from scheduler_app.reports.tables.table import Cell, Column, Row, Table, text_cell, value_cell

LIKE = {
    Phase.READY: State.RUNNING,
    Phase.GONE: State.CREATED,
    Phase.RELEASING: State.KILLED,
    Phase.STRAY: State.FAILED,
}


def offers_table(offers: Iterable[Priced]) -> Table:
    figures = ("VRAM", "$/H", "ALL-IN", "$/TB ↓↑", "MBIT/S ↓↑", "RELIAB", "CUDA")
    columns = [
        Column("OFFER"),
        Column("GPU"),
        *(Column(name, numeric=True) for name in figures),
        Column("IN"),
    ]
    return Table(columns, [Row(_offer_cells(each)) for each in offers])


def _offer_cells(priced: Priced) -> list[Cell]:
    offer = priced.offer
    return [
        value_cell(offer.id, str),
        text_cell(offer.gpus),
        value_cell(offer.gpu_ram / 1024, "{:.0f}GB".format),
        value_cell(priced.hourly, "{:.3f}".format),
        value_cell(priced.all_in, "{:.3f}".format),
        text_cell(f"{offer.inet_down_cost * 1000:.0f}/{offer.inet_up_cost * 1000:.0f}"),
        text_cell(f"{offer.inet_down:.0f}/{offer.inet_up:.0f}"),
        value_cell(offer.reliability, "{:.1%}".format),
        value_cell(offer.cuda_max_good, "{:.1f}".format),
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
                cost_cell(rental.cost_usd, rental.assumed_usd),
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
    if rental.silent_seconds and not rental.problem and rental.phase != Phase.STRAY:
        return f"unconfirmed by vast.ai for {duration(rental.silent_seconds)}"
    return rental.problem or rental.reason or ("" if rental.phase == Phase.READY else rental.status_text)
