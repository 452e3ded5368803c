"""Loops as people write them are stopped at every step and started again, in this process and with no run.

The oracle is the same code undisturbed. `trace` holds what each step saw.
"""

import io
import sys
import textwrap
import types
from types import SimpleNamespace

import pytest
import torch

from scheduler_app.worker.model.model_state import ModelState
from scheduler_app.worker.scripts.course import Course, Passes
from scheduler_app.worker.scripts.memory import Memory, visible_schedulers
from scheduler_app.worker.scripts.schedules import Stretcher
from scheduler_app.worker.scripts.shard import Shard, repeat_instead_of_cycling
from scheduler_app.worker.scripts.stack import Stack

HEAD = """
import collections, copy, itertools, numpy, torch
from torch.optim.lr_scheduler import *
from torch.utils.data import DataLoader
from tqdm import tqdm

model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), 1.0)
whole, other = DataLoader(range(8), shuffle=True), DataLoader(range(100, 106), shuffle=True)

def train(*seen):
    run.trace.append((run.course.step, optimizer.param_groups[0]["lr"], *map(str, seen)))
    optimizer.step()
"""


class Stopped(Exception):
    pass


class Run:
    """The parts of own_loop.py that need no coordinator.

    It is stopped at the first safe point from a step on.
    """

    def __init__(self, folder, stop_at=None, saved=None, steps=None):
        self.stack, self.stop_at, self.saved, self.trace = Stack(str(folder)), stop_at, saved, []
        self.course = Course(self.stack, self.keep_state, self.put_back)
        self.unmade, self.stretcher = [], Stretcher(self.course, steps)
        setup, channel = SimpleNamespace(training={"seed": 0}), SimpleNamespace(send=lambda message: None)
        self.script = SimpleNamespace(rank=0, world_size=2, setup=setup, channel=channel, wound=set())

    def join(self, model, optimizer):
        schedulers = visible_schedulers(self.stack)
        self.memory = Memory(ModelState(model), torch.device("cpu"), self.stack, [optimizer], schedulers)
        self.stretcher.watch(schedulers, made_after_join=False)
        repeat_instead_of_cycling(self.stack.modules())
        if self.saved:
            self.course.step = self.course.first_step = self.saved["step"]
            self.memory.take_up(self.saved, is_own=True, is_changed=False)
            self.course.take_up(self.saved["course"])
            self.stretcher.counts = self.saved["stretched"]
        optimizer.register_step_post_hook(self.count_step)

    @property
    def step(self):
        self.course.reader.step_lines.update(self.stack.site()[-1:])
        return self.course.step

    def shard(self, loader):
        shard = Shard(loader, passes := Passes(self.course, lambda samples: None), self.script)
        passes.stretch, passes.length = shard.measure()
        return shard

    def epochs(self, count):
        self.course.epochs = range(count)
        return self.course.count_epochs(range(count))

    def count_step(self, *_):
        course = self.course
        course.before_step()
        if course.step == course.first_step:
            self.memory.note_first_step(course.loops)
        course.after_step()
        if self.stop_at and course.step >= self.stop_at:
            course.seek_safe_point()

    def put_back(self):
        self.unmade += self.memory.put_back()

    def keep_state(self):
        more = {
            "step": self.course.step,
            "course": self.course.describe(),
            "stretched": self.stretcher.counts,
        }
        torch.save(self.memory.describe() | more, file := io.BytesIO())
        raise Stopped(torch.load(io.BytesIO(file.getvalue()), weights_only=True))


@pytest.fixture
def execute(tmp_path, monkeypatch):
    for kind in (
        torch.optim.lr_scheduler.LRScheduler,
        *torch.optim.lr_scheduler.LRScheduler.__subclasses__(),
    ):
        monkeypatch.setattr(kind, "step", kind.step)  # the stretcher replaces these

    def run_script(code, **options):
        (path := tmp_path / "loop.py").write_text(HEAD + textwrap.dedent(code))
        module, run = types.ModuleType("loop"), Run(tmp_path, **options)
        vars(module).update(__file__=str(path), run=run)
        monkeypatch.setitem(sys.modules, "loop", module)
        torch.manual_seed(0)
        try:
            exec(compile(path.read_text(), str(path), "exec"), vars(module))
        except Stopped as stopped:
            run.saved = stopped.args[0]
        else:
            run.saved = None
        run.course.end()
        return run

    return run_script


LOOPS = {
    "epochs": """
        by_epoch, by_step = StepLR(optimizer, 1, 0.5), CosineAnnealingLR(optimizer, 3 * len(whole))
        run.join(model, optimizer)
        best, history, recent = 9, [], collections.deque(maxlen=2)
        for epoch in run.epochs(3):
            total, sums = 0, numpy.zeros(2)
            for index, rows in enumerate(tqdm(run.shard(whole), disable=True), 1):
                total += int(rows); sums += index; recent.append(index)
                train(epoch, index, rows, total, sums, recent, best, history, torch.rand(1))
                by_step.step()
            by_epoch.step(); history.append({"total": total})
            best = min(best, numpy.float64(total / 9).item())
    """,
    "two shards and a look at one": """
        run.join(model, optimizer)
        first, second = run.shard(whole), run.shard(other)
        next(iter(first))
        for epoch in run.epochs(3):
            for a, b in zip(first, second):
                train(epoch, a, b)
            for a in second:
                pass
    """,
    "two passes in an epoch": """
        run.join(model, optimizer)
        for epoch in run.epochs(2):
            for loader in (run.shard(whole), run.shard(other)):
                for rows in loader:
                    train(epoch, rows)
    """,
    "accumulation in a class": """
        class Trainer:
            def __init__(self):
                self.name, self.seen, self.average = "own", 0, copy.deepcopy(model)
                self.generator = torch.Generator().manual_seed(1)

            def fit(self, loader):
                for epoch in run.epochs(3):
                    self.one_epoch(loader)

            def one_epoch(self, loader):
                count = 0
                for index, rows in enumerate(loader):
                    self.seen, count = self.seen + 1, count + 1
                    if index % 2:
                        noise = torch.rand(1, generator=self.generator)
                        train(rows, self.seen, count, self.average.bias, noise)
                        self.average.bias.data += 1

        trainer = Trainer()
        run.join(model, optimizer)
        trainer.fit(run.shard(whole))
    """,
    "steps from a parameter": """
        def fit(first):
            total, best = 0, None
            batches = (rows for _ in itertools.count() for rows in loader)
            for step in range(first, 7):
                rows = next(batches)
                train(step, rows, total, best and best.bias)
                total += int(rows)
                if step == 2:
                    best = copy.deepcopy(model); best.bias.data.fill_(3)

        run.join(model, optimizer)
        loader = run.shard(whole)
        fit(run.step)
    """,
    "while": """
        run.join(model, optimizer)
        step, evaluations = run.step, 0
        while True:
            evaluations += step % 4 == 0
            optimizer.param_groups[0]["lr"] = 1 / (1 + step)
            with torch.no_grad():
                train(step, evaluations)
            step += 1
            if step == 3:
                continue
            if step > 6:
                break
    """,
    "a large batch that is fetched ahead": """
        def fetch(step):
            return torch.full([20_000], step), torch.full([2], step)

        run.join(model, optimizer)
        (images, labels), named = fetch(0), dict(zip("xy", fetch(0)))
        for step in range(run.step, 4):
            train(images[0] == labels[0], named["x"][0] == named["y"][0])
            images, labels = fetch(step + 1)
            named = dict(zip("xy", fetch(step + 1)))
    """,
    "one pass over a range": """
        run.join(model, optimizer)
        for rows in run.shard(DataLoader(range(10))):
            train(rows)
    """,
    "cycle": """
        from itertools import cycle

        run.join(model, optimizer)
        first, second = itertools.cycle(run.shard(whole)), cycle(run.shard(other))
        for step in range(run.step, 10):
            train(next(first), next(second))
    """,
    "state that is tucked away": """
        import argparse, sys, types

        helper = sys.modules["helper"] = types.ModuleType("helper")
        helper.__file__, helper.waited = __file__, 0
        args, model.temperature = argparse.Namespace(global_step=0), 1.0

        def make_counter():
            count = 0
            def counter():
                nonlocal count
                count += 1
                return count
            return counter

        def anneal():
            model.temperature /= 2
            helper.waited += 1
            args.global_step += 1

        counter = make_counter()
        run.join(model, optimizer)
        for step in range(run.step, 6):
            train(model.temperature, helper.waited, args.global_step, step and counter())
            anneal()
    """,
    "records and a large table": """
        import dataclasses, pathlib

        @dataclasses.dataclass
        class Row:
            step: int

        run.join(model, optimizer)
        path, rows, losses, counts = None, [], torch.zeros(50_000), numpy.zeros(50_000)
        for step in range(run.step, 5):
            train(repr(path), rows, losses.sum(), counts.sum())
            path = pathlib.Path(f"{step}.pt")
            rows.append(Row(step))
            losses.add_(1)
            counts[step] += 1
    """,
    "while over epochs": """
        run.join(model, optimizer)
        loader, epoch = run.shard(whole), 0
        while epoch < 3:
            epoch += 1
            for rows in loader:
                train(epoch, rows)
    """,
    "while over a shard": """
        run.join(model, optimizer)
        while run.step < 12:
            for rows in run.shard(whole):
                train(rows)
    """,
}


@pytest.mark.filterwarnings("ignore:Detected call", "ignore:Seems like")
@pytest.mark.parametrize("code", LOOPS.values(), ids=LOOPS)
def test_a_loop_goes_on_from_any_step_as_if_it_had_not_stopped(execute, code):
    calm, restarts = execute(code), 0
    for step in range(1, len(calm.trace)):
        first = execute(code, stop_at=step)
        second = first.saved and execute(code, saved=first.saved, stop_at=first.saved["step"] + 2)
        third = second and second.saved and execute(code, saved=second.saved)
        restarts += bool(second)
        assert [entry for run in (first, second, third) if run for entry in run.trace] == calm.trace, step
    assert restarts >= len(calm.trace) // 2 - 1 and not calm.course.advice


@pytest.mark.parametrize(
    ("loop", "line"),
    [
        (
            "first = run.step == 0\nfor epoch in range(1, 3):\n  for rows in loader: train()",
            "in run.epochs(1, 3)`",
        ),
        ("for step in range(4): train()", "`for step in range(run.step, total)`"),
        ("for step, rows in zip(range(3), loader): train()", "`for step in range(run.step, total)`"),
        ("def one():\n  for rows in loader: train()\none()\none()", "`for epoch in run.epochs(n)`"),
    ],
)
def test_a_loop_that_would_begin_at_its_top_again_is_told_its_line(execute, loop, line):
    assert line in execute(f"run.join(model, optimizer); loader = run.shard(whole)\n{loop}").course.advice


@pytest.mark.filterwarnings("ignore:Detected call", "ignore:Seems like")
@pytest.mark.parametrize(
    ("scheduler", "epochs", "end", "steps", "taken"),
    [
        ("CosineAnnealingLR(optimizer, 3 * len(whole))", "run.epochs(3)", "", None, 24),
        ("OneCycleLR(optimizer, 1, 3 * len(whole))", "range(3)", "", 24, 24),
        ("LambdaLR(optimizer, lambda step: 1)", "run.epochs(3)", "", None, 24),
        ("CosineAnnealingLR(optimizer, 3 * len(whole) // 2)", "range(3)", "", None, 12),
        ("CosineAnnealingLR(optimizer, 7)", "run.epochs(9)", "if run.step == 7: raise Stop", 7, 7),
        ("CosineAnnealingLR(optimizer, 8)", "run.epochs(9)", "if run.step == 8: return", None, 8),
        *(
            (
                "LambdaLR(optimizer, lambda _: 1)",
                "run.epochs(3)",
                f"if run.step >= {limit}: return",
                None,
                taken,
            )
            for limit, taken in {"24": 24, "3 * 6": 18, "12": 12, "len(whole)": 8, "1000": 24}.items()
        ),
    ],
)
def test_a_schedule_ends_with_the_last_step_however_it_was_planned(
    execute, scheduler, epochs, end, steps, taken
):
    code = f"""
        class Stop(Exception): pass

        def fit():
            for epoch in {epochs}:
                for rows in run.shard(whole):
                    train()
                    scheduler.step()
                    {end}

        scheduler = {scheduler}
        run.join(model, optimizer)
        try: fit()
        except Stop: pass
        run.trace.append(scheduler.last_epoch)
    """
    assert execute(code, steps=steps).trace[-1] == taken


def test_a_restart_names_the_variable_whose_state_it_cannot_put_back(execute):
    code = """
        run.join(model, optimizer)
        average = None
        for step in range(run.step, 4):
            train()
            average = average or torch.optim.swa_utils.AveragedModel(model)
    """
    assert execute(code, saved=execute(code, stop_at=2).saved).unmade == ["average"]
