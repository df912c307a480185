"""`--metrics-port`: an HTTP endpoint for Prometheus."""

import contextlib
import logging
from collections.abc import Iterator

from cudarpc._base.addresses import endpoint
from cudarpc._cli.errors import CommandError, UsageError
from cudarpc._observability.metrics import MetricsCollector

_log = logging.getLogger("cudarpc")


@contextlib.contextmanager
def starting(host: str, port: int | None, local_rank: int) -> Iterator[None]:
    """Around the user's imports: a taken port fails before them, and they may register the collector."""
    if port is None:
        yield
        return
    if not 0 <= port < (1 << 16) - local_rank:
        raise UsageError(f"--metrics-port must be from 0 to {(1 << 16) - 1 - local_rank}, not {port}")
    try:
        collector = MetricsCollector()
    except ImportError as error:
        raise CommandError(str(error)) from None
    import prometheus_client

    port = port and port + local_rank
    try:
        server, _ = prometheus_client.start_http_server(port, host)
    except (OSError, UnicodeError) as error:
        raise CommandError(
            f"Cannot serve metrics at {endpoint(host, port)}: {error}. Check --metrics-port and its host"
        ) from None
    _log.info("Metrics are at http://%s/metrics", endpoint(host, server.server_port))
    yield
    with contextlib.suppress(ValueError):  # it is there already
        prometheus_client.REGISTRY.register(collector)
