"""The scenarios have teeth: each seeded mistake makes one fail that passes without it.

To try one: `pytest tests/sim/test_future_mistakes.py -k "record_stream"`.
"""

import dataclasses
import sys

import pytest

import cudarpc.futures

from .future_mistakes import MISTAKES
from .future_scenarios import SCENARIOS, run
from .future_values import check_found
from .mutation import Mutation, mutated

pytestmark = pytest.mark.usefixtures("device")


def check(name, futures, sim):
    try:
        (run if name in SCENARIOS else check_found)(name, futures, sim)
    finally:
        sim.reset()


@pytest.mark.parametrize("name", MISTAKES)
def test_mistake_is_caught(sim, name):
    mistake = MISTAKES[name]
    with mutated(dataclasses.replace(mistake, new=mistake.old), "cudarpc.futures") as unchanged:
        check(mistake.caught_by, unchanged, sim)
    # Only a failed check counts. Any other error means that the mutation is broken.
    with (
        mutated(mistake, "cudarpc.futures") as futures,
        pytest.raises((AssertionError, pytest.fail.Exception)),
    ):
        check(mistake.caught_by, futures, sim)


@pytest.mark.parametrize(
    ("mutation", "message"),
    [
        (Mutation("futures/_future.py", "text that is not there", ""), "0 times"),
        (Mutation("futures/_future.py", "self", "self"), "times, not once"),
        (Mutation("_base/limits.py", "60.0", "60.0"), "does not import"),
    ],
)
def test_a_mutation_that_does_not_apply_is_an_error(mutation, message):
    with pytest.raises(LookupError, match=message), mutated(mutation, "cudarpc.futures"):
        pass
    assert sys.modules["cudarpc.futures"] is cudarpc.futures
