"""Random programs give the same values with a model on workers as in one process.

Set MODEL_PROGRAMS for a longer run.
"""

import os

import pytest

from tests.training.programs import Program

PROGRAMS = int(os.environ.get("MODEL_PROGRAMS", "40"))


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_a_random_program_equals_one_process(group, tmp_path, seed):
    program = Program(seed, tmp_path)
    try:
        program.run(steps=12)
    except BaseException as error:
        error.add_note(f"{program.design}: {[getattr(each, '__name__', each) for each in program.log]}")
        raise
