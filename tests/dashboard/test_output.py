import pytest

from dashboard.output import LONGEST_LINE, last_lines
from scheduler_app.models import Output, Worker
from tests.reports.stored import store_run


@pytest.fixture
def printed(db):
    """Stores pieces of output, each given as (rank, text)."""

    def store(*pieces):
        run = store_run()
        workers = [Worker.objects.create(run=run, rank=rank) for rank in (0, 1)]
        Output.objects.bulk_create(
            Output(run=run, worker=workers[rank], time=0, text=text) for rank, text in pieces
        )
        return run.output.all()

    return store


def test_pieces_join_into_each_workers_own_lines(printed):
    pieces = printed((0, "a\nb"), (1, "x"), (0, "c\n\nd"), (1, "y\n"))
    lines = last_lines(pieces, 10)
    assert [text for rank, text in lines if rank == 0] == ["a", "bc", "", "d"]
    assert [text for rank, text in lines if rank == 1] == ["xy"]


def test_a_progress_bar_shows_its_last_state_without_colours(printed):
    assert last_lines(printed((0, "1%\r2"), (0, "%\r\x1b[32m3%\x1b[0m\r\n")), 10) == [(0, "3%")]


def test_a_search_reaches_the_first_line_and_across_pieces(printed):
    pieces = printed((0, "the Nee"), (0, "dle\n"), *[(0, f"hay {number}\n") for number in range(1000)])
    assert last_lines(pieces, 10, "needle") == [(0, "the Needle")]
    assert last_lines(pieces, 2) == [(0, "hay 998"), (0, "hay 999")]


def test_an_endless_line_is_shortened_around_the_match(printed):
    pieces = printed((0, "x" * 9000 + "needle"), (0, "y" * 9000))
    for search, part in (("needle", "needle"), ("", "y" * LONGEST_LINE)):
        [(_, text)] = last_lines(pieces, 10, search)
        assert part in text and len(text) <= LONGEST_LINE + 1
