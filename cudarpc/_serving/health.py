"""gRPC's standard health service. It needs no token, because probes send none.

grpcio's own servicer writes to a watcher under a lock that a change of status needs, so any client that
does not read could keep a draining worker SERVING.
"""

import asyncio
import contextlib
from typing import Any

import grpc
from grpc_health.v1.health_pb2 import DESCRIPTOR, HealthCheckResponse

from cudarpc._serving.services import GrpcExchange, ServiceRegistry
from cudarpc._serving.status import StatusError, exhausted

_MOST_WATCHERS = 1024


class Health:
    """The health service, and the clients that watch it."""

    def __init__(self, services: ServiceRegistry) -> None:
        self._services = services
        self._serving = False
        self._watchers: dict[asyncio.Event, asyncio.AbstractEventLoop] = {}
        service = DESCRIPTOR.services_by_name["Health"]
        services.add(service, {"Check": self._check, "Watch": self._watch}, public=True)

    def set_serving(self, serving: bool) -> None:
        """Change the status, and wake the clients that watch it. Any thread may call this."""
        if serving != self._serving:
            self._serving = serving
            for changed, loop in self._watchers.copy().items():
                with contextlib.suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(changed.set)

    async def _check(self, request: Any, _exchange: GrpcExchange) -> Any:
        response = self._status(request.service)
        if response.status == HealthCheckResponse.SERVICE_UNKNOWN:
            raise StatusError(grpc.StatusCode.NOT_FOUND, f"There is no service {request.service!r:.140}")
        return response

    async def _watch(self, request: Any, exchange: GrpcExchange) -> None:
        if len(self._watchers) >= _MOST_WATCHERS:
            raise exhausted(f"{_MOST_WATCHERS} clients are watching already. Use Check")
        changed = asyncio.Event()
        self._watchers[changed] = asyncio.get_running_loop()
        try:
            told = None
            while True:
                if (status := self._status(request.service)) != told:
                    await exchange.write(told := status)
                await changed.wait()
                changed.clear()
        finally:
            del self._watchers[changed]

    def _status(self, service: str) -> Any:
        if service and service not in self._services.services:
            return HealthCheckResponse(status="SERVICE_UNKNOWN")
        return HealthCheckResponse(status="SERVING" if self._serving else "NOT_SERVING")
