"""The doctor's whole self-test, with real children, on the simulated device."""

import json

from tests.devices.scripts import run_script

SITECUSTOMIZE = """
import atexit, pathlib, os
from tests import simdev

folder = pathlib.Path(__file__).parent
atexit.register(lambda: (folder / f"races-{os.getpid()}").write_text(repr(simdev.races())))
"""


def test_the_self_test_uses_the_device_and_has_no_race(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SITECUSTOMIZE)
    (tmp_path / "command.py").write_text("from cudarpc._cli import main\nraise SystemExit(main())")
    output = run_script(tmp_path / "command.py", "doctor", "--json", also_on_path=[tmp_path])
    findings = {each["check"]: each for each in map(json.loads, output.splitlines())}
    for check in ("devices", "streams", "remat"):
        assert findings[check]["level"] == "ok" and "sim:0" in findings[check]["text"]
    assert [findings[f"{lane} lane"]["level"] for lane in ("shm", "tcp", "grpc")] == ["ok"] * 3
    # The doctor and three workers. The process that forks them runs no exit handlers.
    assert [path.read_text() for path in tmp_path.glob("races-*")] == ["[]"] * 4
