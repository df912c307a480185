import threading

from tests import puppets


def group():
    return puppets.state["group"]


def keep(**values):
    puppets.state.update(values)


def kept(name):
    return puppets.state[name]


def group_threads():
    return [thread for thread in threading.enumerate() if thread.name == "cudarpc-collectives"]


def on_each_member(body):
    """Makes a test of `body(group)`, which all three workers run at once."""

    def test(trio):
        puppets.together(trio, lambda: body(group()))

    return test
