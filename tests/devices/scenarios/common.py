from tests.devices import rig


def echo(value):
    return value


def add(tensor, amount):
    """Only right if `tensor` was ready on these streams, and only ready for one who waits for them."""
    early = tensor + amount
    rig.slow(tensor.device)
    return early.clone()


def registry():
    """A list, and a decorator that adds to it."""
    listed = []
    return listed, lambda scenario: listed.append(scenario) or scenario
