"""A worker's exposed functions and gRPC's standard services, from its start to its drain."""

import threading

from cudarpc._serving.functions import FunctionService
from cudarpc._serving.services import ServiceRegistry
from cudarpc.agent import Agent


class Serving:
    """The services that a worker offers to gRPC clients."""

    def __init__(self, agent: Agent, services: ServiceRegistry) -> None:
        # Here, so that `import cudarpc` neither waits for these nor claims their names in protobuf's pool.
        from cudarpc._serving.health import Health
        from cudarpc._serving.reflection import add_reflection

        self._functions = FunctionService(agent, services)
        self.counters = self._functions.counters
        self._health = Health(services)
        add_reflection(services)
        self._lock = threading.RLock()
        self._draining = False
        agent.drains.append(self.drain)

    def open(self) -> None:
        """Handlers run from now on."""
        with self._lock:
            self._health.set_serving(not self._draining)

    def drain(self) -> bool:
        """Turn new calls away. Returns whether some are still under way."""
        with self._lock:
            self._draining = True
            busy = self._functions.admission.close()
            self._health.set_serving(False)
        return busy
