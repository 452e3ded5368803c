"""How the worker program and a script's imports are loaded."""

import gc
import importlib
import sys
from contextlib import suppress

import pytest

from scheduler_app.backends.launch import probe
from scheduler_app.backends.local import LocalMachine
from scheduler_app.worker.imports import when_imported


@pytest.mark.parametrize("name", ["program.zip", "scheduler_app/worker/node/supervisor.py"])
async def test_a_node_keeps_the_programs_bytecode_and_mends_a_damaged_file(tmp_path, name):
    machine = LocalMachine(str(tmp_path))
    await probe(machine)
    [program] = (tmp_path / "programs").iterdir()
    [bytecode] = program.rglob("relay.*.pyc")
    compiled_at, whole = bytecode.stat().st_mtime_ns, (program / name).read_bytes()
    (program / name).write_bytes(whole[:100])

    await probe(machine)

    assert (program / name).read_bytes() == whole
    assert bytecode.stat().st_mtime_ns == compiled_at


@pytest.mark.parametrize("set_by_script", [gc.enable, gc.disable])
def test_an_awaited_import_pauses_the_collector_and_leaves_it_as_it_was(
    tmp_path, monkeypatch, request, set_by_script
):
    (tmp_path / "large_library.py").write_text("import gc\nwas_collecting = gc.isenabled()")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    request.addfinalizer(gc.enable)
    seen = []
    when_imported("large_library", lambda module: seen.append(module.was_collecting))
    set_by_script()

    importlib.import_module("large_library")
    del sys.modules["large_library"]

    assert (seen, gc.isenabled()) == ([False], set_by_script is gc.enable)


@pytest.mark.parametrize(("last_line", "expected"), [("is_whole = True", [True, True]), ("1 / 0", [])])
def test_a_module_that_is_half_imported_is_awaited_to_its_end(tmp_path, monkeypatch, last_line, expected):
    seen = []

    def watch():
        when_imported("framework", lambda module: seen.append(module.is_whole))

    monkeypatch.setattr(sys, "watch", watch, raising=False)
    (tmp_path / "framework.py").write_text(f"import sys\nsys.watch()\nsys.watch()\n{last_line}")
    monkeypatch.syspath_prepend(tmp_path)

    with suppress(ZeroDivisionError):
        importlib.import_module("framework")
    sys.modules.pop("framework", None)

    assert seen == expected
