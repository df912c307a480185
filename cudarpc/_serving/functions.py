"""The service of functions.proto. It runs on gRPC's loop, and leaves the functions to the callee."""

import asyncio
import inspect
from collections.abc import Callable
from typing import Any

import grpc
import torch

from cudarpc._base.annotations import signature_of
from cudarpc._base.sizes import format_size
from cudarpc._proto import functions_pb2 as protos
from cudarpc._serving import registry
from cudarpc._serving.arguments import Arguments
from cudarpc._serving.backlog import Admission, ByteCredit
from cudarpc._serving.client_call import ClientCall
from cudarpc._serving.client_stream import ClientStream
from cudarpc._serving.counters import ClientCounters, Mark
from cudarpc._serving.results import Result
from cudarpc._serving.services import GrpcExchange, ServiceRegistry
from cudarpc._serving.status import StatusError, exhausted, invalid
from cudarpc._wire.exceptions import printable
from cudarpc.agent import Agent

# A larger request may hold so many values that going through them would stall the loop.
_MOST_DECODED_ON_THE_LOOP = 16 << 10


class FunctionService:
    """The methods of the `Functions` service."""

    def __init__(self, agent: Agent, services: ServiceRegistry) -> None:
        self.admission = Admission()
        self.counters = ClientCounters()
        self._agent = agent
        # Apart, so that a long upload does not shut out the small calls.
        self._requests = ByteCredit(agent.options.max_inflight_bytes)
        self._uploads = ByteCredit(agent.options.max_inflight_bytes)
        services.add(
            protos.DESCRIPTOR.services_by_name["Functions"],
            {
                "Call": self._call,
                "CallChunked": self._call_chunked,
                "CallStream": self._call_stream,
                "ListFunctions": _list_functions,
            },
        )

    async def _call(self, request: protos.CallRequest, exchange: GrpcExchange) -> None:
        with self.counters.counting(exchange, request.function) as mark, self.admission.admitted():
            call = await self._prepare(request, exchange, mark, chunked=False)
            await exchange.write((await self._run_unchunked(call)).response)

    async def _call_stream(self, request: protos.CallRequest, exchange: GrpcExchange) -> None:
        with self.counters.counting(exchange, request.function) as mark, self.admission.admitted():
            call = await self._prepare(request, exchange, mark, chunked=False)
            stream = ClientStream(self._agent, call)
            self.counters.streams += 1
            try:
                await self._run_unchunked(call)
                async for response in stream.responses():
                    await exchange.write(response)
                    self.counters.items_sent += 1
            finally:
                self.counters.streams -= 1
                stream.close()

    async def _run_unchunked(self, call: ClientCall) -> Result:
        if not self._requests.try_take(call.size):  # waiting would not help, for it is in memory already
            window = format_size(self._agent.options.max_inflight_bytes)
            raise exhausted(f"The worker's queue of {window} (max_inflight_bytes) is full. Try later")
        return await call.run(self._requests)

    async def _call_chunked(self, _chunks: object, exchange: GrpcExchange) -> None:
        with self.counters.counting(exchange, None) as mark, self.admission.admitted():
            first = await exchange.read()
            if first is None or not first.HasField("request"):
                raise invalid("The first chunk must have the request")
            call = await self._prepare(first.request, exchange, mark, chunked=True)
            await self._uploads.take(call.size)  # while this waits, HTTP/2 holds the client back
            try:
                await _receive_payload(exchange, call.unopened)
            except BaseException:
                self._uploads.give_back(call.size)
                raise
            result = await call.run(self._uploads)
            await exchange.write(protos.ResponseChunk(response=result.response))
            for piece in result.pieces():
                await exchange.write(protos.ResponseChunk(data=piece))

    async def _prepare(
        self, request: protos.CallRequest, exchange: GrpcExchange, mark: Mark, chunked: bool
    ) -> ClientCall:
        function = registry.find(request.function)
        if function is None:
            raise StatusError(
                grpc.StatusCode.NOT_FOUND,
                f"Worker {self._agent.roster.me.name!r} exposes no function {request.function!r:.140}. "
                f"It exposes: {', '.join(registry.exposed()) or 'none'}",
            )
        devices = self._agent.devices.bounds
        if exchange.bytes_read <= _MOST_DECODED_ON_THE_LOOP:
            arguments = Arguments(request, devices, chunked)
        else:
            arguments = await asyncio.to_thread(Arguments, request, devices, chunked)
        size = exchange.bytes_read + arguments.payload_bytes
        if size > (limit := self._agent.options.max_message_bytes):
            raise exhausted(
                f"The request has {format_size(size)}, "
                f"and the limit is {format_size(limit)} (max_message_bytes)"
            )
        return ClientCall(self._agent, request.function, function, arguments, size, exchange, mark)


async def _receive_payload(exchange: GrpcExchange, arguments: Arguments) -> None:
    async for chunk in exchange:
        if chunk.WhichOneof("content") != "data":
            raise invalid("Every chunk after the first must have data")
        arguments.receive(chunk.data)
    arguments.require_whole_payload()


async def _list_functions(_request: object, _exchange: GrpcExchange) -> protos.ListFunctionsResponse:
    return protos.ListFunctionsResponse(functions=await asyncio.to_thread(_describe_all))


def _describe_all() -> list[protos.FunctionInfo]:
    """Not on the loop, because a default's `repr` is the user's code."""
    return [
        protos.FunctionInfo(
            name=name,
            signature=_signature(each),
            doc=printable(inspect.getdoc(each) or ""),
            streams=_yields(each),
        )
        for name, each in registry.exposed().items()
    ]


def _signature(function: Callable[..., Any]) -> str:
    if isinstance(function, torch.nn.Module):  # whose `__call__` takes anything
        function = function.forward
    try:
        return printable(str(signature_of(function)))
    except Exception:
        return ""


def _yields(function: Callable[..., Any]) -> bool:
    if isinstance(function, torch.nn.Module):
        function = function.forward
    return inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)
