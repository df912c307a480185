"""A token file that release f464595 made still admits its holders. This one guards nothing."""

import os
from pathlib import Path

import cudarpc
from tests import internals

RELEASED = Path(__file__).parent / "f464595" / "token"
PROOF = "ae5322eafc7bee89147c0c9920d9704b2d5a5d91789f8e5b6e973fb841a7167a"
"""What the release's key for that token gave as the proof of b"field"."""


def test_it_is_found_where_the_release_put_it_and_left_as_it_was(stage, tmp_path, monkeypatch):
    path = tmp_path / "cudarpc" / "token"
    path.parent.mkdir()
    path.touch(mode=0o600)
    path.write_bytes(RELEASED.read_bytes())
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    x, y = stage.group(["x", "y"], {"x": {"token": None}, "y": {"token": RELEASED.read_text().strip()}})
    assert x.run(cudarpc.rpc_sync, "y", os.getpid) == y.pid
    assert path.read_bytes() == RELEASED.read_bytes()


def test_it_gives_the_key_that_it_gave_then():
    auth = internals.module("_base.auth")
    assert auth.GroupKey(RELEASED.read_text().strip()).prove(b"field").hex() == PROOF
