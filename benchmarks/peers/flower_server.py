"""Flower's `start_server`, its fastest way across machines. It evaluates nothing and loads no torch."""

import statistics
import sys
from typing import Any

from flwr.server import ServerConfig, start_server
from flwr.server.strategy import FedAvg

from benchmarks.peers import record_round


def main(address: str, workers: int, records: str) -> None:
    def merged(reports: list[tuple[int, dict[str, Any]]]) -> dict[str, Any]:
        record_round(records, statistics.fmean(metrics["loss"] for _, metrics in reports))
        return {}

    strategy = FedAvg(
        fraction_evaluate=0,
        min_fit_clients=workers,
        min_available_clients=workers,
        accept_failures=False,
        fit_metrics_aggregation_fn=merged,
    )
    start_server(server_address=address, config=ServerConfig(num_rounds=10**9), strategy=strategy)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3])
