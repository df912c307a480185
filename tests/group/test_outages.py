"""Networks that fail and come back, between hosts that are network namespaces."""

import os
import subprocess

import cudarpc
from tests import handlers, internals
from tests.group.test_first_use import NAMES, strangers
from tests.hosts import Hosts
from tests.puppets import eventually, together


def route(verb, address):
    subprocess.run(["ip", "route", verb, "unreachable", address], check=True)


def count_failed_dials():
    sessions = internals.module("agent._transport.connecting.sessions")
    dial = sessions.Sessions.dial

    async def counted(self, member):
        try:
            await dial(self, member)
        except sessions.Refused:
            handlers.note("failed")
            raise

    sessions.Sessions.dial = counted


def test_a_first_call_outlasts_a_short_loss_of_the_route(stage):
    network = Hosts(stage)
    group = [network.host() for _ in NAMES]
    for rank, puppet in enumerate(group):
        url = f"tcp://{group[0].address}:7000"
        stage.joining(NAMES[rank], rank, len(group), puppet, init_method=url, dead_after=1000)
    for puppet in group:
        puppet.result()
    one, two = strangers(group)
    pairs = (group[one], group[two]), (group[two], group[one])
    for here, there in pairs:
        here.run(count_failed_dials)
        here.run(route, "add", there.address)
    group[one].run(lambda: handlers.keep("call", cudarpc.rpc_async(two, os.getpid)))
    eventually(lambda: group[one].run(lambda: len(handlers.events) > 2 or handlers.kept["call"].done()))
    for here, there in pairs:
        here.run(route, "del", there.address)
    assert group[one].run(lambda: handlers.kept["call"].wait()) == group[two].pid
    assert together(group, handlers.worker_names) == [NAMES] * len(group)
