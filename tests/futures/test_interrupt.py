"""Ctrl-C, in a real process."""

import signal
import subprocess
import sys

PROGRAM = """
import signal
from cudarpc.futures import CUDAFuture, as_completed, wait_all
from cudarpc.futures._blocking import this_thread

class Announce:  # in a handler's place: a wait calls it just before it sleeps
    def before_wait(self): print("waiting", flush=True)
    def take_again(self): pass

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
this_thread.slot = Announce()
future = CUDAFuture()
for wait in (
    future.wait,
    lambda: future.wait(600),
    lambda: wait_all([future]),
    lambda: next(as_completed([future])),
):
    try:
        wait()
    except KeyboardInterrupt:
        print("interrupted", flush=True)
future.set_result("still usable")
print(future.wait())
"""


def test_ctrl_c_ends_each_kind_of_wait():
    with subprocess.Popen([sys.executable, "-c", PROGRAM], stdout=subprocess.PIPE, text=True) as process:
        try:
            for _ in range(4):
                assert process.stdout.readline() == "waiting\n"
                process.send_signal(signal.SIGINT)
                assert process.stdout.readline() == "interrupted\n"
            assert process.stdout.read() == "still usable\n"
            assert process.wait() == 0
        finally:
            process.kill()
