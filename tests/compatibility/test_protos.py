"""`make lint` runs scripts/check-protos. These show that it sees a break."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
PUBLIC, STORED = "pilothouse/v1/session.proto", "pilothouse_session/v1/state.proto"


def check_after(folder, file, old, new):
    shutil.copy(CHECKOUT / "buf.yaml", folder)
    proto = shutil.copytree(CHECKOUT / "proto", folder / "proto") / file
    text = proto.read_text()
    assert old in text
    proto.write_text(text.replace(old, new, 1))
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    command = ["scripts/check-protos", folder]
    return subprocess.run(command, cwd=CHECKOUT, env=environment, capture_output=True, text=True)


def test_a_new_field_passes(release, tmp_path):
    checked = check_after(tmp_path, PUBLIC, "message Turn {", "message Turn { string later = 999;")

    assert (checked.returncode, checked.stdout, checked.stderr) == (0, "", "")


@pytest.mark.parametrize(
    ("file", "old", "new", "complaint"),
    [
        (PUBLIC, "rpc Steer(", "rpc Nudge(", 'RPC "Steer" on service "SessionService" was deleted'),
        (PUBLIC, "string answer =", "string reply =", 'changed name from "answer" to "reply"'),
        (STORED, "string session_id =", "int64 session_id =", 'changed type from "string" to "int64"'),
    ],
)
def test_a_break_fails(release, tmp_path, file, old, new, complaint):
    checked = check_after(tmp_path, file, old, new)

    assert checked.returncode and complaint in checked.stdout
