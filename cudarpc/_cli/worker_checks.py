"""The doctor's checks of another worker, in the order in which a connection depends on them."""

import dataclasses
import ipaddress
from collections.abc import Iterator

from cudarpc._base.addresses import is_loopback
from cudarpc._cli import connecting, targets
from cudarpc._cli.asking import ask, ask_any
from cudarpc._cli.connecting import WorkerAddress
from cudarpc._cli.credentials import Credentials
from cudarpc._cli.findings import Fault, Finding
from cudarpc._proto.observability_pb2 import GroupStatus
from cudarpc.agent import RendezvousSettings


def check_target(
    target: WorkerAddress | RendezvousSettings, credentials: Credentials, timeout: float
) -> Iterator[Finding]:
    if isinstance(target, WorkerAddress):
        yield from _check_worker(target, credentials, timeout)
        return
    try:
        addresses = targets.candidates(target, credentials, timeout)
    except Fault as fault:
        yield fault.finding
        return
    try:  # a worker knows better than the store who is in the group now
        addresses = list(map(targets.address_of, ask_any(addresses, credentials, timeout)[1].workers))
    except Fault:
        yield Finding("rendezvous", f"{target.url} lists {len(addresses)}, of which none answers")
    else:
        yield Finding("rendezvous", f"{target.url} leads to a group of {len(addresses)}")
    for address in addresses:
        findings = list(_check_worker(address, credentials, timeout))
        for finding in [each for each in findings if each.level != "ok"]:
            yield dataclasses.replace(finding, text=f"{address.name}: {finding.text}")
        if all(each.level == "ok" for each in findings):
            yield Finding("worker", f"{address.name} at {address} passes every check")


def _check_worker(address: WorkerAddress, credentials: Credentials, timeout: float) -> Iterator[Finding]:
    try:
        resolved = connecting.resolve(address)
        if resolved != [address.host]:
            yield Finding("name", f"{address.host} is {', '.join(resolved)}")
        connecting.connect(address, timeout).close()
        yield Finding("connection", f"{address} takes connections")
        tls = connecting.require_grpc(address, credentials, timeout)
        secure = "and each side trusts the other's certificate" if tls else "with no TLS"
        yield Finding("grpc", f"It speaks HTTP/2, {secure}")
        status = ask(address, credentials, timeout, alone=True)
    except Fault as fault:
        yield fault.finding
        return
    (row,) = status.workers
    yield Finding(
        "cudarpc", f"It is worker {row.name!r}, of rank {row.rank}, with our protocol and our token"
    )
    advertised = targets.address_of(row)
    if is_loopback(advertised.host) and not any(ipaddress.ip_address(each).is_loopback for each in resolved):
        text = f"It tells other workers that it is at {advertised}, which only its own host can reach"
        yield Finding("advertised", text, "warning", "loopback", "Set its option advertise_host")
    yield _check_data_port(address, status, timeout)


def _check_data_port(address: WorkerAddress, status: GroupStatus, timeout: float) -> Finding:
    if not status.data_port:
        return Finding("data port", "It has none, so gRPC carries its calls")
    data = WorkerAddress(address.host, status.data_port)
    try:
        connecting.connect(data, timeout).close()
    except Fault as fault:
        advice = "Calls work, but over gRPC, which is slower. Fix the option data_port, and open it"
        return Finding("data port", fault.finding.text, "warning", "data-port-blocked", advice)
    return Finding("data port", f"{data} takes connections, for the TCP lane")
