import pytest

from scheduler_app.backends.ssh.line import SshLine
from scheduler_app.errors import BadInput

BOX = SshLine("box", "root", 2222)


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("ssh -p 2222 root@box", BOX),
        ("ssh root@box -p2222", BOX),
        ("$ /usr/bin/ssh -l root -p 2222 box  # the big one", BOX),
        ("ssh -p 2222 root@box -L 8080:localhost:8080", BOX),
        ("ssh -AtCp 2222 \\\n  root@box", BOX),
        ("ssh\xa0–p 2222 “root@box”", BOX),
        ("ssh://root@box:2222", BOX),
        ("root@box:2222", BOX),
        ("ssh -i $HOME/.ssh/lab box", SshLine("box", keys=("~/.ssh/lab",))),
        ("ssh 4090", SshLine("4090")),
        ("box", SshLine("box")),
        ("ssh me@corp.example@box", SshLine("box", "me@corp.example")),
        ("ssh root@2001:db8::1", SshLine("2001:db8::1", "root")),
        ("ssh://[::1]:2222", SshLine("::1", port=2222)),
        ("ssh -i '/my keys/a' -i ~/b box", SshLine("box", keys=("/my keys/a", "~/b"))),
        ("ssh -J a@one:23,two -F /etc/mine box", SshLine("box", jump="a@one:23,two", config="/etc/mine")),
        ("ssh -o Port=23 -o 'User me' box", SshLine("box", options=("Port=23", "User=me"))),
    ],
)
def test_a_line_is_read_as_pasted_and_survives_being_stored(text, line):
    assert SshLine.parse(text) == line
    assert SshLine.parse(str(line)) == line


def test_a_relative_key_is_kept_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert SshLine.parse("ssh -i my.pem box").keys == (str(tmp_path / "my.pem"),)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "names no host"),
        ("ssh -p 2222", "names no host"),
        ("ssh -p twenty box", "port cannot be twenty"),
        ("ssh box:70000", "port cannot be 70000"),
        ("ssh --port 22 box", "--port not recognized"),
        ("ssh -P 2222 box", "Write -p 2222"),
        (r"ssh -i C:\Users\me\id box", "is a Windows path"),
        (r"ssh -i ~\.ssh\id box", "is a Windows path"),
        ("ssh 192.168.001.010", "without leading zeros"),
        ("192168100200", "is not an address"),
        ("ssh 'box", "No closing quotation"),
        ("ssh box nvidia-smi", "Leave out any command"),
        ("ssh 'root@$(hostname)'", "not a host name"),
        ("ssh -J 'a b' box", "not a host name"),
        ("ssh -o Port box", "has no value"),
        ("ssh -o 'User=a\nPort=1' box", "control character"),
    ],
)
def test_a_bad_line_is_refused_with_its_cause(text, complaint):
    with pytest.raises(BadInput, match=complaint):
        SshLine.parse(text)
