"""Flower's FedAvg on workloads/ballasted_gpt.py, unencrypted. The server only saves each round's weights.

flower_gpt server ADDRESS WORKERS FOLDER ROUNDS | client ADDRESS RANK STEPS | score FOLDER

SCHEDULE has JSON with `ballast`, `step_seconds`, and the `steps` that the rate is planned for.
"""

import json
import os
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy
import torch
from flwr.client import NumPyClient, start_client
from flwr.compat.server import app
from flwr.server import ServerConfig, start_server
from flwr.server.strategy import FedAvg

from benchmarks.support.workloads import CHAR_GPT

sys.path.insert(0, str(CHAR_GPT.parent))
from benchmarks.workloads import ballasted_gpt as job

CONTEXT, BATCH, LR = 32, 8, 3e-3
NO_KEEPALIVE = 2**31 - 1  # to gRPC, which then also sets no TCP_USER_TIMEOUT
SCHEDULE = json.loads(os.environ["SCHEDULE"])


class Client(NumPyClient):
    def __init__(self, rank: int, steps: int) -> None:
        torch.manual_seed(0)
        self.model, self.windows, self.steps = (
            job.make_model(SCHEDULE["ballast"], CONTEXT),
            job.make_data(CONTEXT).tensors[0],
            steps,
        )
        self.optimizer = job.make_optimizer(self.model, LR)
        self.taken = 0
        torch.manual_seed(1 + rank)

    def load(self, arrays: list[Any]) -> None:
        for parameter, array in zip(self.model.parameters(), arrays, strict=True):
            parameter.data.copy_(torch.from_numpy(array))

    def get_parameters(self, config: dict[str, Any]) -> list[Any]:
        return [parameter.detach().numpy() for parameter in self.model.parameters()]

    def fit(self, parameters: list[Any], config: dict[str, Any]) -> tuple[list[Any], int, dict[str, Any]]:
        self.load(parameters)
        for _ in range(self.steps):
            self.optimizer.param_groups[0]["lr"] = LR * job.lr_scale(self.taken / SCHEDULE["steps"])
            self.taken += 1
            self.optimizer.zero_grad()
            job.compute_loss(
                self.model, [self.windows[torch.randint(len(self.windows), (BATCH,))]]
            ).backward()
            job.before_step(self.model)
            self.optimizer.step()
            job.after_step(SCHEDULE["step_seconds"])
        return self.get_parameters(config), self.steps, {}


def serve(address: str, workers: int, folder: Path, rounds: int) -> None:
    def save(number: int, arrays: list[Any], config: dict[str, Any]) -> None:
        if number:
            numpy.savez(folder / "partial.npz", *arrays)
            (folder / "partial.npz").rename(folder / f"at-{time.time()}.npz")

    def begin(number: int) -> dict[str, Any]:
        if number == 1:
            (folder / "began").write_text(str(time.time()))
        return {}

    # The first round is configured before its clients are waited for, so wait here.
    class AllThere(FedAvg):
        def initialize_parameters(self, client_manager: Any) -> None:
            client_manager.wait_for(workers)

        # Flower would go on with the old weights, and those would be scored.
        def aggregate_fit(self, server_round: int, results: list[Any], failures: list[Any]) -> Any:
            if failures:
                print(f"Flower's round {server_round} failed: {failures}", flush=True)
                os._exit(1)  # After an exception, gRPC's threads would keep the process alive.
            return super().aggregate_fit(server_round, results, failures)

    # Socket buffers are not scaled with the link, so gRPC's timeouts would end a slow connection.
    app.start_grpc_server = partial(app.start_grpc_server, keepalive_time_ms=NO_KEEPALIVE)
    options = {"min_fit_clients": workers, "min_available_clients": workers, "fraction_evaluate": 0}
    strategy = AllThere(evaluate_fn=save, on_fit_config_fn=begin, accept_failures=False, **options)
    start_server(server_address=address, config=ServerConfig(num_rounds=rounds), strategy=strategy)


def score(folder: Path) -> None:
    client, began, curve = Client(0, 0), float((folder / "began").read_text()), []
    for path in sorted(folder.glob("at-*.npz")):
        client.load(list(numpy.load(path).values()))
        with torch.no_grad():
            loss = job.evaluate(client.model.eval(), torch.device("cpu"), CONTEXT, "")["loss"]
        curve.append((float(path.stem.removeprefix("at-")) - began, float(loss)))
    (folder / "curve.json").write_text(json.dumps(curve))


if __name__ == "__main__":
    torch.set_num_threads(1)
    match sys.argv[1:]:
        case ["server", address, workers, folder, rounds]:
            serve(address, int(workers), Path(folder), int(rounds))
        case ["client", address, rank, steps]:
            start_client(
                server_address=address, client=Client(int(rank), int(steps)).to_client(), insecure=True
            )
        case ["score", folder]:
            score(Path(folder))
