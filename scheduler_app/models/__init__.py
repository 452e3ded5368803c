from scheduler_app.models.coordinators import Coordinator
from scheduler_app.models.jobs import Job, Project
from scheduler_app.models.nodes import Node, Seat
from scheduler_app.models.records import Event, Metric, MetricSummary, Output, ResourceSample, Round, Worker
from scheduler_app.models.runs import Experiment, JobRun
from scheduler_app.models.states import ENDED, LIVE, Reason, State

__all__ = [
    "ENDED",
    "LIVE",
    "Coordinator",
    "Event",
    "Experiment",
    "Job",
    "JobRun",
    "Metric",
    "MetricSummary",
    "Node",
    "Output",
    "Project",
    "Reason",
    "ResourceSample",
    "Round",
    "Seat",
    "State",
    "Worker",
]
