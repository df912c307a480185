import pytest

from tests.puppets import Stage, state, together


def _make_group():
    from cudarpc.collectives import Group

    state["group"] = Group(["a", "b", "c"])


@pytest.fixture(scope="module")
def trio():
    """Three workers that keep a group of all three in `state["group"]`."""
    stage = Stage()
    try:
        puppets = stage.group(["a", "b", "c"])
        together(puppets, _make_group)
        yield puppets
    finally:
        stage.close()
