"""One small program for each rule of CUDAFuture on devices.

Each takes the module `cudarpc.futures`, or a copy with a mistake in it, and the simulator.
`run` fails a scenario for a failed assertion and for any race.
"""

from . import bounds, callbacks, combinators, waiting
from .common import SCENARIOS, run

__all__ = ["SCENARIOS", "bounds", "callbacks", "combinators", "run", "waiting"]
