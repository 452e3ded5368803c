import os
import time

from scheduler_app.worker import folders


def test_only_what_no_worker_has_used_for_a_month_is_removed(tmp_path):
    names = ("cache/old", "cache/in-use", "cache/recent", "environments/old", "seats/old", "mine/old")
    for name in names:
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "file").touch()
        os.utime(tmp_path / name, (0, time.time() - 86400 * (29 if "recent" in name else 31)))

    folders.in_use(tmp_path / "cache/in-use")
    folders.remove_unused(tmp_path)

    left = {path.parent.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("file")}
    assert left == set(names) - {"cache/old", "environments/old"}
