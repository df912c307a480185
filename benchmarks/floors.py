"""What moving bytes costs with no framework: `memcpy`, a bare socket and a bare grpcio stream."""

import asyncio
import socket
import time
from collections.abc import AsyncIterator
from multiprocessing.connection import Connection
from statistics import median
from typing import Any

import grpc
import numpy as np
from groups import median_seconds, processes

_GRPC_CHUNK = 1 << 20
_GRPC_OPTIONS = [("grpc.enable_http_proxy", 0)]


def copy_twice(size: int, duration: float) -> float:
    """There and back, between buffers whose pages are in use already."""
    ours, theirs, back = np.ones((3, size), np.uint8)
    return median_seconds(lambda: (np.copyto(theirs, ours), np.copyto(back, theirs)), duration)


def socket_echo(tcp: bool, size: int, count: int, duration: float) -> float:
    """`count` messages of `size` bytes are sent to another process, and then their echoes are read."""
    if tcp:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            near, far = socket.create_connection(listener.getsockname()), listener.accept()[0]
        for end in (near, far):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    else:
        near, far = socket.socketpair()
    peer = processes.Process(target=_echo_on_socket, args=(far, size, count), daemon=True)
    peer.start()
    far.close()
    message, answers = np.ones(size, np.uint8).data, np.ones(size * count, np.uint8).data

    def step() -> None:
        for _ in range(count):
            near.sendall(message)
        near.recv_into(answers, 0, socket.MSG_WAITALL)

    with near:
        seconds = median_seconds(step, duration)
    peer.join()
    return seconds


def _echo_on_socket(end: socket.socket, size: int, count: int) -> None:
    messages = np.ones(size * count, np.uint8).data
    while end.recv_into(messages, 0, socket.MSG_WAITALL):
        for start in range(0, len(messages), size):
            end.sendall(messages[start : start + size])


def grpc_echo(size: int, duration: float) -> float:
    """A buffer of `size` bytes goes into one of another process and back, on a standing `grpc.aio` stream."""
    reader, writer = processes.Pipe(duplex=False)
    server = processes.Process(target=_on_loop, args=(_serve, size, writer), daemon=True)
    server.start()
    client = processes.Process(
        target=_on_loop, args=(_call, reader.recv(), size, duration, writer), daemon=True
    )
    client.start()
    try:
        return reader.recv()
    finally:
        for process in (server, client):
            process.kill()
            process.join()


def _on_loop(function: Any, *args: object) -> None:
    asyncio.run(function(*args))


async def _write(stream: Any, buffer: memoryview) -> None:
    for start in range(0, len(buffer), _GRPC_CHUNK):
        await stream.write(buffer[start : start + _GRPC_CHUNK].tobytes())


async def _read(stream: Any, buffer: memoryview) -> bool:
    for start in range(0, len(buffer), _GRPC_CHUNK):
        if not (chunk := await stream.read()):
            return False
        buffer[start : start + _GRPC_CHUNK] = chunk
    return True


async def _serve(size: int, ready: Connection) -> None:
    async def echo(_requests: AsyncIterator[bytes], stream: Any) -> None:
        buffer = np.ones(size, np.uint8).data
        while await _read(stream, buffer):
            await _write(stream, buffer)

    server = grpc.aio.server()
    methods = {"Echo": grpc.stream_stream_rpc_method_handler(echo)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Bare", methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    ready.send(port)
    await server.wait_for_termination()


async def _call(port: int, size: int, duration: float, results: Connection) -> None:
    sent, received = (np.ones(size, np.uint8).data for _ in range(2))
    async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", _GRPC_OPTIONS) as channel:
        stream = channel.stream_stream("/Bare/Echo")()
        samples: list[float] = []
        while len(samples) < 6 or sum(samples[3:]) < duration:
            start = time.perf_counter()
            await _write(stream, sent)
            await _read(stream, received)
            samples.append(time.perf_counter() - start)
        await stream.done_writing()
        await stream.code()
    results.send(median(samples[3:]))
