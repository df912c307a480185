"""The addresses that `status` and `doctor` take, and the workers that a rendezvous lists."""

import contextlib
import dataclasses
import os
import shutil
import tempfile
from collections.abc import Iterator

from cudarpc._cli import connecting
from cudarpc._cli.connecting import WorkerAddress
from cudarpc._cli.credentials import TOKEN_ADVICE, Credentials
from cudarpc._cli.errors import UsageError
from cudarpc._cli.findings import Fault
from cudarpc._proto.observability_pb2 import GroupStatus
from cudarpc.agent import Rendezvous, RendezvousSettings, StoreUnavailable, split_file_url

_NOT_STARTED = "Check that the job is running, and that this is its init_method"


def parse(text: str) -> WorkerAddress | RendezvousSettings:
    text = text.strip()
    if text.startswith("file://"):
        path, _ = split_file_url(text)
        if not path:
            raise UsageError(f"{text!r} is not an address. Write file:///PATH, with the whole path")
        return RendezvousSettings(text, 1, None, path=path)
    if text == "env://":
        host, port = (os.environ.get(name, "").strip() for name in ("MASTER_ADDR", "MASTER_PORT"))
        if not host or not port:
            raise UsageError("Give an address such as HOST:PORT, or set MASTER_ADDR and MASTER_PORT")
        text = f"tcp://[{host.strip('[]')}]:{port}" if ":" in host else f"tcp://{host}:{port}"
    if text.startswith("tcp://"):
        store = parse_address(text.removeprefix("tcp://").partition("?")[0].rstrip("/"))
        return RendezvousSettings(text, 1, None, store.host, store.port)
    return parse_address(text)


def parse_address(text: str) -> WorkerAddress:
    """A port alone is one of this machine's."""
    host, _, port = text.rpartition(":")
    bracketed = host.startswith("[") and host.endswith("]")
    odd = any(each in "/@?# " or not each.isprintable() for each in host) or (":" in host and not bracketed)
    if odd or not (port.isdecimal() and len(port) < 6 and 0 < int(port) < 1 << 16):
        raise UsageError(
            f"{text!r} is not an address. Write HOST:PORT or [IPV6]:PORT for a worker, and tcp://HOST:PORT "
            "or file:///PATH for a rendezvous. A port is from 1 to 65535"
        )
    return WorkerAddress(host.strip("[]").replace("%25", "%") or "127.0.0.1", int(port))


def address_of(worker: GroupStatus.Worker) -> WorkerAddress:
    host, _, port = worker.address.rpartition(":")
    return WorkerAddress(host.strip("[]"), int(port), worker.name)


def candidates(
    target: WorkerAddress | RendezvousSettings, credentials: Credentials, timeout: float
) -> list[WorkerAddress]:
    """Where workers may be, by rank. A rendezvous also lists those that have gone."""
    if isinstance(target, WorkerAddress):
        return [target]
    if target.host and connecting.speaks_first(address := WorkerAddress(target.host, target.port), timeout):
        return [address]  # a store does not, so this is a worker's own port
    with _harmless(target) as settings:
        rendezvous = Rendezvous(settings, credentials.key, "")
        try:
            entries = rendezvous.read_members(timeout)
        except StoreUnavailable:
            raise Fault(
                "rendezvous",
                "not-a-store",
                f"{target.url} does not answer as torch's store",
                "If it is a worker's own port, leave out tcp://. Otherwise rank 0 may be frozen",
            ) from None
    latest = {member.rank: member for member, signed in entries if signed}
    if not entries:
        raise Fault("rendezvous", "no-workers", f"No worker has joined at {target.url}", _NOT_STARTED)
    if not latest:
        text = f"The workers that met at {target.url} have another token"
        raise Fault("token", "wrong-token", text, TOKEN_ADVICE)
    return [
        WorkerAddress(each.host, each.port, each.name, each.incarnation) for _, each in sorted(latest.items())
    ]


@contextlib.contextmanager
def _harmless(settings: RendezvousSettings) -> Iterator[RendezvousSettings]:
    """torch's FileStore writes to its file even when it only reads, so it is given a copy."""
    if settings.host:
        yield settings
        return
    start = b""
    if os.path.isfile(settings.path):
        with open(settings.path, "rb") as file:
            start = file.read(16 << 20)
    if b"cudarpc/" not in start:
        raise Fault("rendezvous", "no-workers", f"No worker has joined at {settings.url}", _NOT_STARTED)
    with tempfile.TemporaryDirectory() as folder:
        yield dataclasses.replace(
            settings, path=shutil.copyfile(settings.path, os.path.join(folder, "store"))
        )
