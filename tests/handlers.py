"""Functions for tests to call remotely, and gates to hold them with."""

import collections
import threading
import weakref

import torch

import cudarpc
from tests import internals
from tests.puppets import TIMEOUT, eventually

_lock = threading.Lock()
_gates = collections.defaultdict(threading.Event)
_tracked = weakref.WeakValueDictionary()
events = _events = []  # a split model's blocks may write only a private variable
kept = {}


def echo(value):
    return value


def fail(error):
    raise error


def gate(name):
    with _lock:
        return _gates[name]


def open_gate(name):
    gate(name).set()


def pass_gate(name, result=None):
    """Blocks in a way that cudarpc does not hear of, and so keeps its slot."""
    note(f"at {name}")
    assert gate(name).wait(TIMEOUT), f"the gate {name} was never opened"
    return result


def note(event):
    _events.append(event)


def noted():
    return list(events)


def await_event(worker, event, times=1):
    eventually(lambda: cudarpc.rpc_sync(worker, noted).count(event) >= times, f"{event!r} on {worker}")


def keep(name, value):
    kept[name] = value


def forget(name):
    del kept[name]


def reset():
    with _lock:
        for each in _gates.values():
            each.set()
        _gates.clear()
    events.clear()
    kept.clear()


class MovedAtCopy(torch.overrides.TorchFunctionMode):
    """As another thread may, moves a tensor's storage when a copy is about to read it. It then holds -1."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.copy_:
            self.tensor.untyped_storage().resize_(2 * self.tensor.nbytes)
            self.tensor.fill_(-1)
        return func(*args, **kwargs or {})


class Tracked:
    def __init__(self, label):
        self.label = label
        _tracked[label] = self

    def get_label(self):
        return self.label


def is_alive(label):
    return label in _tracked


def tls_options(directory, signer, trusted=None, host="127.0.0.1"):
    issued = signer.issue_cert(host)
    directory.mkdir(exist_ok=True)
    paths = [directory / name for name in ("cert.pem", "key.pem", "ca.pem")]
    for path, blob in zip(
        paths, (issued.cert_chain_pems[0], issued.private_key_pem, (trusted or signer).cert_pem), strict=True
    ):
        blob.write_to_path(path)
    return cudarpc.TlsOptions(*paths)


def worker_names():
    return [worker.name for worker in cudarpc.workers()]


def own_member():
    return internals.agent().roster.me.SerializeToString()
