import contextlib
import signal
from pathlib import Path

from tests.puppets import eventually


@contextlib.contextmanager
def frozen(puppet):
    def states():
        return {
            stat.read_text().rpartition(") ")[2][0]
            for stat in Path(f"/proc/{puppet.pid}/task").glob("*/stat")
        }

    puppet.signal(signal.SIGSTOP)
    try:
        eventually(lambda: states() == {"T"})
        yield
    finally:
        puppet.signal(signal.SIGCONT)
