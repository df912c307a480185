"""What becomes of tasks when their program ends with no `shutdown`."""

import subprocess
import sys

from tests.puppets import TIMEOUT

PROGRAM = """
import atexit, time, cudarpc
atexit.register(lambda: print("finished", sum(each.done() and not each.exception() for each in futures)))
cluster = cudarpc.local_cluster(1)
pool = cudarpc.Executor()
futures = [pool.submit(time.sleep, {seconds}) for _ in range(3)]
{end}
"""


def finished(seconds, end):
    command = [sys.executable, "-c", PROGRAM.format(seconds=seconds, end=end)]
    return subprocess.run(command, capture_output=True, text=True, timeout=3 * TIMEOUT, check=False).stdout


def test_a_program_finishes_its_tasks_before_it_exits():
    assert finished(0.1, "pool.shutdown(wait=False)\ndel pool") == "finished 3\n"


def test_a_program_that_crashes_does_not_wait_for_them():
    assert finished(1000, "1 / 0") == "finished 0\n"
