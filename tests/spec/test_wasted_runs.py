"""Submissions that would pay for a run with nothing to show."""

import pytest

from scheduler_app.errors import BadInput
from scheduler_app.spec.outline import read_outline
from scheduler_app.spec.plan import make_plan
from scheduler_app.spec.scripts import outline_of_script


@pytest.mark.parametrize(
    ("name", "listed", "values"),
    [
        ("lr", "0.01, 0.1, 1e-2, .10", [0.01, 0.1]),
        ("hidden", [10, "10", "1e1", 4], [10, 4]),
        ("seed", "2,1,2", [2, 1]),
    ],
)
def test_a_sweep_runs_each_value_once_however_it_is_spelled(write_job, name, listed, values):
    job = write_job()
    plan = make_plan(read_outline(job.name, {job.name: job.read_bytes()}.get), {"sweep": {name: listed}})
    assert [run.params[name] for run in plan.runs] == values
    assert len(plan.settings.sweep[name]) == len(values)
    assert any(f"{name} lists a value more than once" in warning for warning in plan.warnings)


def test_a_job_is_refused_as_a_script_unless_it_also_runs_itself(write_job, tmp_path):
    with pytest.raises(BadInput, match=r"tiny.py is a job.*Start it with `train`"):
        outline_of_script(tmp_path, write_job().name)
    for ending in ("model = make_model()", "if __name__ == '__main__': fire.Fire()"):
        assert outline_of_script(tmp_path, write_job(ending).name).is_script
