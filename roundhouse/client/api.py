"""The HTTP API as Python objects."""

import itertools
import os
import time
import warnings
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, Self
from urllib.parse import quote

import httpx

from roundhouse.client import servers, submission
from roundhouse.client.connection import Connection
from roundhouse.client.errors import BadInput, NotFinished, ServerError
from roundhouse.client.files import Destination, replacing
from roundhouse.client.local import LocalServer
from scheduler_app.protocol.files import Entry, stays_inside
from scheduler_app.spec.variables import as_entries

ENDED = ("FINISHED", "FAILED", "KILLED")
LONGEST_PAUSE = 5.0
NO_ROWS = {"after": 2**62}


@dataclass(frozen=True)
class Point:
    """One value of a metric."""

    round: int
    samples: int
    time: float
    value: float


class Client:
    """The server with this URL or saved name, or the chosen one, or else this machine's data folder."""

    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        with ExitStack() as stack:
            if (wanted := url or servers.choice()) != servers.LOCAL:
                server = servers.find(wanted, token)
            elif token:
                raise BadInput("No server is chosen for that token. Call Client(url, token).")
            else:
                server = stack.enter_context(closing(LocalServer())).server
            self._connection = stack.enter_context(closing(Connection(server)))
            self._close = weakref.finalize(self, stack.pop_all().close)

    def __repr__(self) -> str:
        return f"<Client of {self._connection.server}, as {self._connection.user}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Runs go on."""
        self._close()

    def submit(
        self,
        source: str | os.PathLike[str] = ".",
        *,
        secrets: Mapping[str, str] | None = None,
        shown_hourly: float | None = None,
        key: str | None = None,
        **settings: Any,
    ) -> "Experiment":
        """Takes what `train` takes: a job's file, folder or zip, an example's name, or a YAML file.

        With `args`, even an empty list, `source` is a script. With `command` it is the folder or zip in which
        that runs. `secrets` are added to `env`. The same submission with the same `key` gives the experiment
        that it started the first time.
        """
        if secrets:
            settings["env"] = [*as_entries(settings.get("env", [])), *secrets]
        values = {**os.environ, **(secrets or {})}
        document = submission.submit(
            self._connection, Path(source), settings, values=values, shown_hourly=shown_hourly, key=key
        )
        return Experiment(self, document["id"], document)

    def experiment(self, id: str | int) -> "Experiment":
        """An experiment, such as 7, or one of its runs, such as "7.2"."""
        return Experiment(self, str(id)).refresh()

    def experiments(self, **filters: str) -> Iterator["Experiment"]:
        """Newest first. The filters are `project`, `state`, `user`, `text` and `sort`."""
        for page in itertools.count(1):
            reply = self._connection.json("GET", "experiments", params={**filters, "page": page})
            if not reply["experiments"]:
                return
            yield from (Experiment(self, heading["id"]) for heading in reply["experiments"])

    def compare(self, *runs: "Experiment | str | int", **question: Any) -> dict[str, Any]:
        """What each run took to reach a level. It takes `metric`, `level`, `against` and `better`."""
        if unknown := sorted(question.keys() - {"metric", "level", "against", "better"}):
            raise BadInput(f"compare takes metric, level, against and better, but no {unknown[0]}.")
        params = {name: _id_or_text(value) for name, value in question.items() if value is not None}
        params["runs"] = ",".join(map(_id_or_text, runs))
        return dict(self._connection.json("GET", "compare", params=params))

    def nodes(self) -> list[dict[str, Any]]:
        return list(self._connection.json("GET", "nodes")["nodes"])


class Experiment:
    """An experiment, or one run of a set. What needs a single run is refused for a set: use its `runs`.

    `document` is as of the last request that gave one, and `refresh` reads it again.
    """

    def __init__(self, client: Client, id: str, document: dict[str, Any] | None = None) -> None:
        self.client = client
        self.id = id
        self._document = document
        self._connection = client._connection
        self._label = quote(id, safe="")

    def __repr__(self) -> str:
        return f"<Experiment {self.id} ({self.document['name']}): {self.state}>"

    @property
    def document(self) -> dict[str, Any]:
        return self._document or self.refresh().document

    @property
    def state(self) -> str:
        return str(self._run["state"] if "." in self.id else self.document["state"])

    @property
    def runs(self) -> list["Experiment"]:
        return [Experiment(self.client, run["id"], self.document) for run in self._runs]

    @property
    def params(self) -> dict[str, Any]:
        return dict(self._run["params"])

    @property
    def result(self) -> dict[str, float]:
        """The latest evaluation."""
        return {name: float(value) for name, value in self._run["result"].items()}

    def refresh(self) -> Self:
        return self._change("GET", "")

    def wait(self, timeout: float | None = None, *, check: bool = True) -> Self:
        """Waits for its end. Raises TimeoutError, or with `check` NotFinished if a run did not finish."""
        deadline = float("inf") if timeout is None else time.monotonic() + timeout
        pause = 0.1
        for label in [run["id"] for run in self._runs]:
            # A document has every round, and this only the state.
            while self._connection.json("GET", f"runs/{label}/output", params=NO_ROWS)["state"] not in ENDED:
                if (left := deadline - time.monotonic()) <= 0:
                    raise TimeoutError(f"Run {label} has not ended after {timeout:g} s.")
                pause = min(pause * 1.5, LONGEST_PAUSE)
                time.sleep(min(pause, left))
        self.refresh()
        for run in self._runs:
            if check and run["state"] != "FINISHED":
                raise NotFinished(f"Run {run['id']} is {run['state']}. {run['message']}")
        return self

    def stop(self) -> Self:
        """A live run checkpoints first, and ends a little later: `wait(check=False)` waits for that."""
        return self._change("POST", "/stop")

    def release(self) -> Self:
        """Destroys its machines that wait."""
        return self._change("POST", "/release")

    def resume(self, **changes: Any) -> Self:
        """Takes the settings of the `resume` command. A length is the new total."""
        return self._change("POST", "/resume", json=changes, repeatable=False)

    def set(self, **changes: Any) -> Self:
        """Takes the settings of the `set` command, for a run that has not ended."""
        return self._change("PATCH", "", json=changes)

    def delete(self) -> None:
        self._connection.json("DELETE", f"experiments/{self._label}", repeatable=False)

    def metrics(self, name: str) -> list[Point]:
        """Such as "train/loss" or "eval/accuracy", by round."""
        if not name:
            raise BadInput('Name a metric, such as "train/loss".', "name")
        points = self._all("metrics", name=name)
        return [
            Point(point["round"], point["samples"], point["time"], float(point["value"])) for point in points
        ]

    def curves(self) -> list[str]:
        """The names that `curve` takes."""
        return list(self._connection.json("GET", f"runs/{self._label}/curves")["names"])

    def curve(self, name: str, rank: int | None = None) -> dict[int, float]:
        """The values by step: the whole run's, or one worker's."""
        reply = self._connection.json("GET", f"runs/{self._label}/curves", params={"name": name})
        for line in reply["lines"]:
            if line["rank"] == rank:
                return dict(zip(line["steps"], map(float, line["values"]), strict=True))
        if not name:
            raise BadInput('Name a curve, such as "train/loss".', "name")
        raise BadInput(f"Worker {rank} has no line of its own in {name}. Leave out rank.", "rank")

    def events(self) -> list[dict[str, Any]]:
        return list(self._all("events"))

    def output(self, rank: int | None = None) -> str:
        """What the workers printed, or one of them."""
        return "".join(piece["text"] for piece in self._all("output") if rank in (None, piece["rank"]))

    def files(self) -> list[str]:
        """The names of what the job wrote to its output_dir."""
        return list(self._files())

    def download(
        self,
        target: str | os.PathLike[str] = "model.safetensors",
        *,
        best: bool = False,
        extras: bool = False,
        round: int | None = None,
    ) -> Path:
        """Saves the latest or the best model, or that of a kept round, as safetensors."""
        which = {"best": best, "extras": extras} | ({} if round is None else {"round": round})
        return self._fetch("model", Path(target), params=which)

    def download_file(self, name: str, target: str | os.PathLike[str] | None = None) -> Path:
        """Saves one of its `files`, by default in the working folder."""
        return self._fetch(f"files/{quote(name)}", Path(target or PurePosixPath(name).name))

    def download_files(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Saves all of its `files` under `folder`, with their times, modes and links."""
        files = self._files()
        if not all(stays_inside(name, entry.link) for name, entry in files.items()):
            raise ServerError(f"The server named a file outside {folder}, so nothing was saved.")
        destination = Destination(Path(folder))
        for name, entry in files.items():
            destination.save(name, entry, partial(self.download_file, name))
        destination.finish()
        return [destination.root / name for name in files]

    def _files(self) -> dict[str, Entry]:
        listed = self._connection.json("GET", f"runs/{self._label}/files")["files"]
        return {
            file["name"]: Entry(file["bytes"], file["modified"], file["mode"], file["link"])
            for file in listed
        }

    @property
    def _runs(self) -> list[dict[str, Any]]:
        return [run for run in self.document["runs"] if "." not in self.id or run["id"] == self.id]

    @property
    def _run(self) -> dict[str, Any]:
        if len(runs := self._runs) > 1:
            raise BadInput(f"{self.id} is a set of {len(runs)} runs. Take one of its `runs`.")
        return runs[0]

    def _change(self, method: str, action: str, **options: Any) -> Self:
        self._document = self._connection.json(method, f"experiments/{self._label}{action}", **options)
        return self

    def _all(self, kind: str, **query: Any) -> Iterator[dict[str, Any]]:
        while True:
            page = self._connection.json("GET", f"runs/{self._label}/{kind}", params=query)
            yield from page[kind]
            if not page["more"]:
                return
            query["after"] = page["cursor"]

    def _fetch(self, path: str, target: Path, **options: Any) -> Path:
        def save(response: httpx.Response) -> Path:
            with replacing(target) as file:
                file.writelines(response.iter_bytes())
            if note := response.headers.get("Roundhouse-Note"):
                warnings.warn(note, stacklevel=1)
            return target

        return self._connection.request("GET", f"runs/{self._label}/{path}", save, repeatable=True, **options)


def _id_or_text(value: object) -> str:
    return value.id if isinstance(value, Experiment) else str(value)
