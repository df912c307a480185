"""The compiled TLS stream, between the ends of a socket pair that takes little at a time."""

import asyncio
import contextlib
import random
import socket
import ssl

import pytest

from cudarpc._base.auth import GroupKey
from cudarpc.agent._transport.connecting.tls import Tls
from tests.puppets import TOKEN


@contextlib.asynccontextmanager
async def connected(client_token=TOKEN):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        for sock in (ours, theirs):
            sock.setblocking(False)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 6000)
        client, server = Tls.from_token(GroupKey(client_token)), Tls.from_token(GroupKey(TOKEN))
        async with asyncio.TaskGroup() as tasks:
            ends = tasks.create_task(client.wrap(ours, "any")), tasks.create_task(server.wrap(theirs, None))
        yield ends[0].result(), ends[1].result(), ours


@pytest.mark.parametrize("seed", range(3))
async def test_bytes_arrive_whole_however_writes_and_reads_are_cut(seed):
    rng = random.Random(seed)
    data, received, sent, offered = rng.randbytes(1 << 20), bytearray(), 0, 0
    async with connected() as (sender, receiver, _):
        while len(received) < len(data):
            offered = max(offered, sent + rng.choice([1, 100, 16383, 16384, 16385, 100_000]))
            with contextlib.suppress(BlockingIOError):
                sent += sender.send(data[sent:offered])
            space = memoryview(bytearray(rng.choice([1, 5000, 16384, 200_000])))
            with contextlib.suppress(BlockingIOError):
                received += space[: receiver.recv_into(space)]
        assert received == data
        sender.shutdown(socket.SHUT_WR)
        assert receiver.recv_into(space) == 0


async def test_what_counts_as_sent_can_be_read_with_no_further_write():
    async with connected() as (sender, receiver, _):
        sent, space = 0, memoryview(bytearray(1 << 20))
        with pytest.raises(BlockingIOError):
            while True:
                sent += sender.send(bytes(1000))
        assert receiver.recv_into(space) >= sent > 0


async def test_bytes_that_are_no_record_of_the_peers_are_an_error():
    async with connected() as (_, receiver, underneath):
        underneath.send(b"\x17\x03\x03\x00\x20" + bytes(32))
        with pytest.raises(OSError, match="Protocol error"):
            receiver.recv_into(memoryview(bytearray(100)))


async def test_another_token_fails_the_handshake():
    with pytest.raises(ExceptionGroup) as caught:
        async with connected("another " + TOKEN):
            pass
    assert caught.group_contains(ssl.SSLError, match="handshake failed")


async def test_a_client_with_no_certificate_is_refused():
    anyone = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    anyone.check_hostname, anyone.verify_mode = False, ssl.CERT_NONE
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.setblocking(False)
        client = asyncio.create_task(asyncio.to_thread(anyone.wrap_socket, ours))
        with pytest.raises(ssl.SSLError, match="did not return a certificate"):
            await Tls.from_token(GroupKey(TOKEN)).wrap(theirs, None)
        (await client).close()
