"""A worker's exposed functions and gRPC's standard services, from its start to its drain."""

import logging
import threading
from collections.abc import Callable

from cudarpc._serving.functions import FunctionService
from cudarpc._serving.services import ServiceRegistry
from cudarpc.agent import Agent

_log = logging.getLogger("cudarpc")


class Serving:
    """The services that a worker offers to gRPC clients."""

    def __init__(self, agent: Agent, services: ServiceRegistry) -> None:
        self._functions = FunctionService(agent, services)
        self.counters = self._functions.counters
        self._set_serving = _add_standard_services(services)
        self._lock = threading.RLock()
        self._draining = False
        agent.drains.append(self.drain)

    def open(self) -> None:
        """Handlers run from now on."""
        with self._lock:
            self._set_serving(not self._draining)

    def drain(self) -> bool:
        """Turn new calls away. Returns whether some are still under way."""
        with self._lock:
            self._draining = True
            busy = self._functions.admission.close()
            self._set_serving(False)
        return busy


def _add_standard_services(services: ServiceRegistry) -> Callable[[bool], None]:
    """Add gRPC's health and reflection services. Returns the function that sets the health.

    They are imported here so that `import cudarpc` does not claim their names in protobuf's pool. Calls need
    neither, so a checkout also runs on a machine that lacks their packages and cannot fetch them.
    """
    try:
        from cudarpc._serving.health import Health
        from cudarpc._serving.reflection import add_reflection
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in ("grpc_health", "grpc_reflection"):
            raise
        _log.info("No health or reflection service without grpcio-health-checking and grpcio-reflection")
        return lambda _serving: None
    health = Health(services)
    add_reflection(services)
    return health.set_serving
