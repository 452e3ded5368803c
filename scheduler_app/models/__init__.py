from scheduler_app.models.boards import Board
from scheduler_app.models.coordinators import Coordinator, Installation
from scheduler_app.models.history import Batch, Case, Result, Schedule, Series
from scheduler_app.models.jobs import Job, Project
from scheduler_app.models.nodes import LastSeat, Node, Seat
from scheduler_app.models.notices import Ending, Message
from scheduler_app.models.records import (
    CurvePiece,
    Event,
    Metric,
    MetricSketch,
    MetricSummary,
    Output,
    ResourceSample,
    Round,
    Worker,
)
from scheduler_app.models.rentals import Rental
from scheduler_app.models.runs import Experiment, JobRun
from scheduler_app.models.states import ENDED, LIVE, Reason, State

__all__ = [
    "ENDED",
    "LIVE",
    "Batch",
    "Board",
    "Case",
    "Coordinator",
    "CurvePiece",
    "Ending",
    "Event",
    "Experiment",
    "Installation",
    "Job",
    "JobRun",
    "LastSeat",
    "Message",
    "Metric",
    "MetricSketch",
    "MetricSummary",
    "Node",
    "Output",
    "Project",
    "Reason",
    "Rental",
    "ResourceSample",
    "Result",
    "Round",
    "Schedule",
    "Seat",
    "Series",
    "State",
    "Worker",
]
