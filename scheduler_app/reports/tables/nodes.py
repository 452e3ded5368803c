"""The machines, with what our workers use of each."""

from collections import defaultdict

from django.db.models import Count

from scheduler_app.models import LIVE, Node, State, Worker
from scheduler_app.reports.formats import UNKNOWN, gib, gist, one_line, symbol
from scheduler_app.reports.tables.renting import phase_cell, rental_note
from scheduler_app.reports.tables.resources import cores, ratio, total
from scheduler_app.reports.tables.table import Cell, Column, Row, Table, text_cell

COLUMNS = [
    Column("NODE"),
    Column("STATE"),
    *(Column(name, numeric=True) for name in ("CPU", "MEM", "GPU", "GPU MEM", "PRICE", "SLOTS")),
    Column("NOTE", wide=True),
]


def nodes_table(*, staff: bool = True) -> Table:
    nodes = Node.objects.all()
    workers = defaultdict(list)
    for worker in Worker.objects.filter(state__in=LIVE, run__state__in=LIVE):
        workers[worker.node_id].append(worker)
    seated = dict(nodes.order_by().values_list("pk").annotate(Count("seats")))
    rows = [
        Row(_cells(node, workers[node.pk], seated.get(node.pk, 0), node.problem_for(staff=staff)))
        for node in nodes.select_related("rental")
    ]
    return Table(COLUMNS, rows, 'No machines yet. Add one with: nodes add "ssh user@host"')


def _cells(node: Node, workers: list[Worker], seats: int, problem: str) -> list[Cell]:
    rental = getattr(node, "rental", None)
    usages = [worker.usage for worker in workers]
    gpus = node.facts.get("gpus", [])
    used_gpus = [gpu for usage in usages for gpu in usage.get("gpus", [])]
    idle = 0 if node.facts and not workers else None
    taken = max(seats, len(workers))
    # A run keeps its seat on a node while it tries again to reach it.
    stuck = problem and not any(worker.state == State.RUNNING for worker in workers)
    models = ", ".join(sorted({one_line(gpu["name"]) for gpu in gpus}))
    models = (rental and rental_note(rental)) or models
    given = sum(len(worker.gpus) for worker in workers)
    slots = None if node.backend == Node.Backend.LOCAL else node.slots
    return [
        text_cell(node.name),
        phase_cell(rental) if rental and not taken else _state(node, busy=bool(taken) and not stuck),
        ratio(total(usages, "cpu") if workers else idle, node.facts.get("cpus"), cores),
        ratio(total(usages, "rss") if workers else idle, node.facts.get("memory"), gib),
        Cell(f"{given}/{len(gpus)}" if gpus else UNKNOWN, len(gpus), extra={"{} USED": given}),
        ratio(total(used_gpus, "memory_used") or (0 if gpus else None), total(gpus, "memory_total"), gib),
        Cell(f"${rental.hourly:.3f}/h", rental.hourly) if rental else Cell(UNKNOWN),
        Cell(str(taken) if slots is None else f"{taken}/{slots}", taken, extra={"{} TOTAL": slots}),
        Cell(gist(problem) or models, problem or models),
    ]


def _state(node: Node, *, busy: bool) -> Cell:
    if busy:
        name, like = "BUSY", State.RUNNING
    elif not node.enabled:
        name, like = "DISABLED", State.CREATED
    elif node.problem:
        name, like = "UNREACHABLE", State.FAILED
    else:
        name, like = ("READY", State.FINISHED) if node.facts else ("UNCHECKED", State.CREATED)
    return Cell(f"{symbol(like)} {name}", name, state=str(like))
