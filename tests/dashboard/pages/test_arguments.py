"""A script's arguments: pasted, listed and searched."""

import pytest

from scheduler_app.reports.tables import Listing, experiments_table, run_heading
from scheduler_app.spec.settings import Settings
from tests.reports.stored import store, texts


@pytest.mark.parametrize(
    ("pasted", "words"),
    [
        ("--lr 0.1 \\\n  --epochs 3", ["--lr", "0.1", "--epochs", "3"]),
        ("\\\r\n\t--lr 0.1 \\ \r\n--x\\\ny \\\n", ["--lr", "0.1", "--xy"]),
        ("'a\\\nb' \"c\\\nd\" \"it's\" \\\n 'e'", ["a\\\nb", "cd", "it's", "e"]),
        ("a\\\\\nb c\\ d \\' \\\n \\'", ["a\\", "b", "c d", "'", "'"]),
    ],
)
def test_a_backslash_at_a_lines_end_joins_it_to_the_next(pasted, words):
    assert Settings.parse({"args": pasted}).args == words


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("RESNET", "plain"),
        ("--epochs 10", "plain"),
        ("epochs=10", "plain"),
        ("--epochs=1", "hydra"),
        ("depth=50", "hydra"),
        ("größe", "plain"),
        ("c:\\data(", "hydra"),
        ("local", ""),
        ("args", ""),
    ],
)
def test_a_search_finds_arguments(db, text, found):
    store(name="job")
    store(name="plain", settings={"args": ["--arch", "resnet18", "--epochs", "10", "die größe"]})
    store(name="hydra", settings={"args": ["epochs=1", "model.depth=50", "c:\\data(1)"]})
    assert " ".join(row["NAME"] for row in texts(experiments_table(Listing(text=text)))) == found


def test_lists_show_arguments_as_the_script_gets_them(db):
    args = ["--lr", "{lr}", "a b"]
    single = store(settings={"args": args, "params": {"lr": 0.5}}, params={"lr": 0.5})
    store({}, {}, settings={"args": args, "sweep": {"lr": [1, 2]}})

    rows = texts(experiments_table(Listing(), long=True))
    assert (rows[0]["PARAMS"], rows[-1]["PARAMS"]) == ("lr=[1, 2]; --lr {lr} 'a b'", "lr=0.5; --lr 0.5 'a b'")
    assert run_heading(single.runs.get())["Arguments"].text == "--lr 0.5 'a b'"
