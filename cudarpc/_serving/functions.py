"""The service of functions.proto. It runs on gRPC's loop, and leaves the functions to the runner."""

import asyncio
import inspect
from collections.abc import Callable
from typing import Any

import grpc
import torch

from cudarpc._base.sizes import format_size
from cudarpc._proto import functions_pb2 as protos
from cudarpc._serving import registry
from cudarpc._serving.arguments import Arguments
from cudarpc._serving.backlog import Admission, Window
from cudarpc._serving.client_call import ClientCall
from cudarpc._serving.client_stream import ClientStream
from cudarpc._serving.counters import ClientCounters, Mark
from cudarpc._serving.results import Result
from cudarpc._serving.runner import Runner
from cudarpc._serving.services import Exchange, ServiceRegistry
from cudarpc._serving.status import StatusError, exhausted, invalid
from cudarpc._wire.exceptions import printable
from cudarpc.agent import Agent, Stage

# A larger request may hold so many values that going through them would stall the loop.
_MOST_DECODED_ON_THE_LOOP = 16 << 10


class FunctionService:
    """The methods of the `Functions` service."""

    def __init__(self, agent: Agent, services: ServiceRegistry) -> None:
        self.admission = Admission()
        self.counters = ClientCounters()
        self._agent = agent
        self._runner = Runner(agent)
        # Apart, so that a long upload does not shut out the small calls.
        self._requests = Window(agent.options.max_inflight_bytes)
        self._uploads = Window(agent.options.max_inflight_bytes)
        services.add(
            protos.DESCRIPTOR.services_by_name["Functions"],
            {
                "Call": self._call,
                "CallChunked": self._call_chunked,
                "CallStream": self._call_stream,
                "ListFunctions": _list_functions,
            },
        )

    async def _call(self, request: protos.CallRequest, exchange: Exchange) -> None:
        with self.counters.counting(exchange, request.function) as mark, self.admission.admitted():
            call, arguments = await self._prepare(request, exchange, mark, chunked=False)
            await exchange.write((await self._run_unchunked(call, arguments)).response)

    async def _call_stream(self, request: protos.CallRequest, exchange: Exchange) -> None:
        with self.counters.counting(exchange, request.function) as mark, self.admission.admitted():
            call, arguments = await self._prepare(request, exchange, mark, chunked=False)
            stream = ClientStream(self._agent, self._runner, call)
            self.counters.streams += 1
            try:
                await self._run_unchunked(call, arguments)
                del arguments
                async for response in stream.responses():
                    await exchange.write(response)
                    self.counters.items_sent += 1
            finally:
                self.counters.streams -= 1
                stream.close()

    async def _run_unchunked(self, call: ClientCall, arguments: Arguments) -> Result:
        give_back = self._requests.try_take(call.request_bytes)
        if give_back is None:  # waiting would not help, for the request is in memory already
            window = format_size(self._agent.options.max_inflight_bytes)
            raise exhausted(f"The worker's queue of {window} (max_inflight_bytes) is full. Try later")
        try:
            return await self._run(call, arguments, give_back)
        finally:
            give_back()

    async def _call_chunked(self, _chunks: object, exchange: Exchange) -> None:
        with self.counters.counting(exchange, None) as mark, self.admission.admitted():
            first = await exchange.read()
            if first is None or not first.HasField("request"):
                raise invalid("The first chunk must have the request")
            call, arguments = await self._prepare(first.request, exchange, mark, chunked=True)
            # While this waits, HTTP/2 holds the client back.
            give_back = await self._uploads.take(call.request_bytes)
            try:
                async for chunk in exchange:
                    if chunk.WhichOneof("content") != "data":
                        raise invalid("Every chunk after the first must have data")
                    arguments.receive(chunk.data)
                arguments.require_whole_payload()
                result = await self._run(call, arguments, give_back)
            finally:
                give_back()
            del arguments  # the client may take long to read
            await exchange.write(protos.ResponseChunk(response=result.response))
            for piece in result.pieces():
                await exchange.write(protos.ResponseChunk(data=piece))

    async def _prepare(
        self, request: protos.CallRequest, exchange: Exchange, mark: Mark, chunked: bool
    ) -> tuple[ClientCall, Arguments]:
        function = registry.find(request.function)
        if function is None:
            raise StatusError(
                grpc.StatusCode.NOT_FOUND,
                f"Worker {self._agent.roster.me.name!r} exposes no function {request.function!r:.140}. "
                f"It exposes: {', '.join(registry.exposed()) or 'none'}",
            )
        call = ClientCall(request.function, function, chunked, exchange, mark)
        devices = self._agent.devices.bounds
        if exchange.bytes_read <= _MOST_DECODED_ON_THE_LOOP:
            arguments = Arguments(request, devices, chunked)
        else:
            arguments = await asyncio.to_thread(Arguments, request, devices, chunked)
        call.request_bytes = exchange.bytes_read + arguments.payload_bytes
        if call.request_bytes > (limit := self._agent.options.max_message_bytes):
            raise exhausted(
                f"The request has {format_size(call.request_bytes)}, "
                f"and the limit is {format_size(limit)} (max_message_bytes)"
            )
        return call, arguments

    async def _run(self, call: ClientCall, arguments: Arguments, on_start: Callable[[], None]) -> Result:
        self._runner.submit(call, arguments, on_start)
        try:
            outcome = await call.outcome
        except asyncio.CancelledError:  # gRPC's word for a cancellation, a deadline or a lost connection
            self._runner.cancel(call)
            raise
        if isinstance(outcome, StatusError):
            # Raising that very object would make a cycle, through its traceback, that holds the arguments.
            raise StatusError(outcome.code, str(outcome))
        call.mark(Stage.ANSWER_PACKED, outcome.nbytes)
        return outcome


async def _list_functions(_request: object, _exchange: Exchange) -> protos.ListFunctionsResponse:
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
        return printable(str(inspect.signature(function)))
    except Exception:
        return ""


def _yields(function: Callable[..., Any]) -> bool:
    if isinstance(function, torch.nn.Module):
        function = function.forward
    return inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)
