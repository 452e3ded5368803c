"""Every table, as plain data that the terminal, the pages and CSV files are made from."""

from scheduler_app.reports.tables.experiments import experiments_table, run_heading, set_heading, set_table
from scheduler_app.reports.tables.listing import Listing, find_experiments, metric_names
from scheduler_app.reports.tables.nodes import nodes_table
from scheduler_app.reports.tables.resources import gpus_table, monitor_table
from scheduler_app.reports.tables.run import processes_table, summary_table, workers_table
from scheduler_app.reports.tables.table import Cell, Column, Paging, Row, Table, csv_lines, to_csv

__all__ = [
    "Cell",
    "Column",
    "Listing",
    "Paging",
    "Row",
    "Table",
    "csv_lines",
    "experiments_table",
    "find_experiments",
    "gpus_table",
    "metric_names",
    "monitor_table",
    "nodes_table",
    "processes_table",
    "run_heading",
    "set_heading",
    "set_table",
    "summary_table",
    "to_csv",
    "workers_table",
]
