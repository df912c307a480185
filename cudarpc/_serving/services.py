"""Adds services to the worker's gRPC server, behind the check of the token.

gRPC reads a unary method's request before it calls any of our code. So every method is registered as
streaming, which is the same on the wire, and nothing is read until the token has been checked.
"""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from cudarpc._serving.bearer import TOKEN_HEADERS, BearerCheck
from cudarpc._serving.status import StatusError, exhausted, invalid
from cudarpc.agent import Agent, Crowded

_log = logging.getLogger("cudarpc")

_MOST_PUBLIC_REQUEST_BYTES = 1024


class GrpcExchange:
    """One call, as a service's method sees it. Iterating gives the requests."""

    def __init__(self, context: Any, request_class: type[Message], timeout: float | None) -> None:
        self._context = context
        self._request_class = request_class
        self._timeout = timeout
        self.bytes_read = self.bytes_written = 0

    def time_remaining(self) -> float | None:
        seconds: float | None = self._context.time_remaining()
        return seconds

    def metadata(self) -> dict[str, str | bytes]:
        """The request's, without the token. The values of a repeated key are joined, as in HTTP."""
        found: dict[str, Any] = {}
        for key, value in self._context.invocation_metadata() or ():
            if key not in TOKEN_HEADERS:
                found[key] = f"{found[key]},{value}" if key in found and type(value) is str else value
        return found

    async def read(self) -> Any:
        """The next request, or None after the last."""
        async with self._impatient("sent"):
            data = await self._context.read()
        if not isinstance(data, bytes):
            return None
        self.bytes_read += len(data)
        try:
            return self._request_class.FromString(data)
        except DecodeError:
            name = self._request_class.DESCRIPTOR.full_name
            raise invalid(f"The request is not a valid {name}, or it is nested too deeply") from None

    async def read_only_request(self) -> Any:
        request = await self.read()
        if request is None or await self.read() is not None:
            raise invalid("This method takes exactly one request")
        return request

    async def write(self, response: Message) -> None:
        data = response.SerializeToString()
        async with self._impatient("read"):
            await self._context.write(data)
        self.bytes_written += len(data)

    async def __aiter__(self) -> AsyncIterator[Any]:
        while (request := await self.read()) is not None:
            yield request

    @contextlib.asynccontextmanager
    async def _impatient(self, verb: str) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(self._timeout):
                yield
        except TimeoutError:
            raise StatusError(
                grpc.StatusCode.DEADLINE_EXCEEDED,
                f"The client {verb} no message for {self._timeout:g} s (rpc_timeout)",
            ) from None


Method = Callable[[Any, GrpcExchange], Awaitable[Message | None]]
"""Takes the request, or if the client streams an iterator of them. Runs on gRPC's loop, so must not block.

It returns the response, or writes its responses and returns None, or raises `StatusError`.
"""


class ServiceRegistry:
    """The services of a worker's gRPC server. Services are added before the worker joins."""

    def __init__(self, agent: Agent) -> None:
        self.services: dict[str, ServiceDescriptor] = {}
        self._sessions = agent.sessions
        self._check = BearerCheck(agent.security.token, tls=agent.options.tls is not None)
        self._timeout = agent.options.rpc_timeout or None

    def add(
        self, service: ServiceDescriptor, methods: dict[str, Method], public: bool = False, alias: str = ""
    ) -> None:
        """The methods of a `public` service need no token, and each takes one small request."""
        self.services[service.full_name] = service
        handlers: dict[str, Any] = {}
        for name, method in methods.items():
            serve: Any = functools.partial(self._serve, service.methods_by_name[name], method, public)
            handlers[name] = grpc.stream_stream_rpc_method_handler(serve)
        for name in filter(None, (service.full_name, alias)):
            self._sessions.add_service(name, handlers)

    async def _serve(
        self, descriptor: MethodDescriptor, method: Method, public: bool, _requests: object, context: Any
    ) -> None:
        exchange = GrpcExchange(context, GetMessageClass(descriptor.input_type), self._timeout)
        try:
            if refusal := self._check.refusal(context.peer(), context.invocation_metadata() or ()):
                if not public:
                    _end(context, refusal)
                    return
                request = await self._read_unauthenticated(exchange, context.peer())
            else:
                request = exchange if descriptor.client_streaming else await exchange.read_only_request()
            if (response := await method(request, exchange)) is not None:
                await exchange.write(response)
        except StatusError as error:
            _end(context, error)
        except grpc.aio.BaseError:
            _log.debug("The client of %s has gone", descriptor.full_name)

    async def _read_unauthenticated(self, exchange: GrpcExchange, connection: str) -> Any:
        try:
            async with self._sessions.preauth.waiting(connection):
                request = await exchange.read_only_request()
        except Crowded:
            raise exhausted("Too many calls without the token are starting on this connection") from None
        except TimeoutError:
            raise StatusError(grpc.StatusCode.DEADLINE_EXCEEDED, "The request did not arrive") from None
        if exchange.bytes_read > _MOST_PUBLIC_REQUEST_BYTES:
            raise exhausted(f"Without the token, a request may have {_MOST_PUBLIC_REQUEST_BYTES} bytes")
        return request


def _end(context: Any, error: StatusError) -> None:
    context.set_code(error.code)
    context.set_details(str(error))
