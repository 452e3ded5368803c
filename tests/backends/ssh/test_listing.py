import pytest

from scheduler_app.backends.ssh.line import SshLine
from scheduler_app.backends.ssh.listing import Entry, Listing, read_listing
from scheduler_app.errors import BadInput

TABLE = "name,host,user,port,slots,notes\nZoë,one,root,2222,2,big\n,two,me,,,\n"
ENTRIES = [Entry(SshLine("one", "root", 2222), "Zoë", slots=2), Entry(SshLine("two", "me"))]


@pytest.mark.parametrize(
    "data",
    [
        TABLE.encode(),
        TABLE.replace("\n", "\r\n").encode("utf-8-sig"),
        TABLE.replace(",", "\t").encode("utf-16"),
        TABLE.encode("utf-16-be"),
        TABLE.replace("\n", "\r").encode("utf-32"),
        f"```csv\n{TABLE}```\n".encode(),
        TABLE.replace("notes\n", "notes\n-,:-:,--,--,--,--\n").replace(",", " | ").encode(),
        TABLE.replace("host,user,port", "Public IP,SSH user (optional),Port no.").encode(),
        TABLE.replace("2222,2", "2.222E+03,2E+00").replace("me,,", "ｍｅ\u200b,,").encode(),
        ("sep=;\n" + TABLE.replace(",", ";")).encode("cp1252"),
        ("Our machines,,\n\n" + TABLE + ",,,,,\n").encode(),
        TABLE.replace("name,host,user", " Node name ,IP Address,Username").encode(),
        TABLE.replace("2222,2", '"2,222",2.0').replace("me,,", "me,N/A,").encode(),
    ],
)
def test_a_table_is_read_however_a_spreadsheet_saved_it(data):
    assert read_listing(data, "lab.csv") == Listing(ENTRIES, unread=["notes"])


def test_ssh_lines_may_have_comments_and_continuations():
    entries = read_listing(b"# the lab\nssh -p 2222 \\\n  root@one\n\nme@two  # slow\n", "lab.txt").entries
    assert [entry.line for entry in entries] == [entry.line for entry in ENTRIES]


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (b"", "lists no machine"),
        (b"PK\x03\x04\0\0", "save it as CSV"),
        (b"ssh one\nssh -p x two\n", "lab.csv, line 2: The port"),
        (b"one,root,22\n", "needs a heading row"),
        (b"host,slots\none,1.5\n", "lab.csv, line 2: slots cannot be 1.5"),
        (b"host,user\n,root\n", "line 2: It has no host"),
        (b"host,port\none:23,24\n", "line 2: It gives the port as both 23 and 24"),
        (b'host,name\none,"a\nb"\n', "line 3: Its name holds a line break"),
        (b"host,ip\na,b\n", "line 1: Two columns give the host"),
        (b"host,user\na,b,c\n", "more cells than the heading"),
    ],
)
def test_a_bad_list_is_refused_with_its_line(data, complaint):
    with pytest.raises(BadInput, match=complaint):
        read_listing(data, "lab.csv")
