"""`cudarpc worker`: from flags and a launcher's variables to a worker."""

import argparse
import io
import logging
import os
import sys
from pathlib import Path

from cudarpc._base.auth import read_token_file
from cudarpc._base.device_sets import require_present
from cudarpc._base.options import RpcOptions
from cudarpc._cli import credentials, importing, lifetime, metrics_server
from cudarpc._cli.errors import UsageError, printable
from cudarpc._serving import registry
from cudarpc._worker.worker import set_remat_budget, settings_of
from cudarpc.agent import check_name

# The flags that are options of the same name.
_OPTIONS = (
    "init_method",
    "init_timeout",
    "dead_after",
    "transport",
    "bind_host",
    "advertise_host",
    "port",
    "data_port",
    "num_worker_threads",
    "remat_budget",
    "max_message_bytes",
    "max_inflight_bytes",
    "rpc_timeout",
    "trusted_network",
)


def run(arguments: argparse.Namespace) -> int:
    try:
        name, rank, world_size, options = _settings(arguments)
    except (TypeError, ValueError) as error:
        raise UsageError(_in_terms_of_flags(str(error))) from error
    if isinstance(sys.stdout, io.TextIOWrapper):  # a worker's output is a log, read while it runs
        sys.stdout.reconfigure(line_buffering=True)
    handler = _log_to_stderr(arguments.log_level)
    require_present(tuple(options.devices), "--devices")
    set_remat_budget(options)  # now, for the models that the imports load
    with metrics_server.starting(arguments.metrics_host, arguments.metrics_port, _variable("LOCAL_RANK")):
        for listed in arguments.imports:
            importing.load(listed)
    logging.basicConfig(handlers=[handler])  # which does nothing if an import has configured logging
    if options.exposed_only and not registry.exposed():
        raise UsageError(
            "There is nothing to serve. Give --import a module that uses @cudarpc.expose, "
            "or join a group with --init-method or torchrun"
        )
    return lifetime.serve(name, rank, world_size, options, arguments.drain_timeout)


def _settings(arguments: argparse.Namespace) -> tuple[str, int, int | None, RpcOptions]:
    given = {name: value for name in _OPTIONS if (value := getattr(arguments, name)) is not None}
    wants_group = any(
        each is not None for each in (arguments.init_method, arguments.rank, arguments.world_size)
    )
    if arguments.exposed_only and wants_group:
        raise ValueError("--exposed-only joins no group, so leave out --init-method, --rank and --world-size")
    launched = bool(os.environ.get("RANK") and os.environ.get("MASTER_ADDR"))
    options = RpcOptions(exposed_only=arguments.exposed_only or not (wants_group or launched), **given)
    if not arguments.drain_timeout >= 0:
        raise ValueError(f"--drain-timeout must be at least 0 seconds, not {arguments.drain_timeout:g}")

    settings = settings_of(options, -1 if arguments.rank is None else arguments.rank, arguments.world_size)
    if settings.rank < 0 and "{rank}" in " ".join([arguments.name, *arguments.devices]):
        raise ValueError("A worker in a group needs --rank, or else a --name and --devices without {rank}")
    rank = _variable("RANK") if options.exposed_only else settings.rank
    local_rank = _variable("LOCAL_RANK")

    def filled(text: str) -> str:
        return text.replace("{rank}", str(rank)).replace("{local_rank}", str(local_rank))

    check_name(name := filled(arguments.name))
    devices = [each for listed in arguments.devices for each in filled(listed).replace(",", " ").split()]
    options.set_devices([int(each) if each.isdecimal() else each for each in devices if each != "cpu"])
    options.port = options.port and options.port + local_rank
    options.data_port = options.data_port and options.data_port + local_rank
    options.tls = credentials.tls_options(arguments)
    if arguments.token_file is not None:
        options.token = read_token_file(Path(arguments.token_file).expanduser())
    return name, settings.rank, settings.world_size, options


def _variable(name: str) -> int:
    text = os.environ.get(name, "").strip() or "0"
    if not text.isdecimal():
        raise ValueError(f"{name} must be a whole number, not {text!r}")
    return int(text)


def _in_terms_of_flags(message: str) -> str:
    if message.startswith("init_rpc needs a rank"):
        return "A worker in a group with a world size needs --rank, or with env:// the variable RANK"
    subject, _, rest = message.partition(" ")
    if subject in (*_OPTIONS, "devices", "rank", "world_size"):
        return f"--{subject.replace('_', '-')} {rest}"
    return message


class _Formatter(logging.Formatter):
    """A log formatter that spells out whatever a terminal would act on."""

    def format(self, record: logging.LogRecord) -> str:
        """An exception's text may come from a client."""
        lines = super().format(record).split("\n")
        return "\n".join(" " * (len(line) - len(line.lstrip(" "))) + printable(line) for line in lines)


def _log_to_stderr(level: str) -> logging.Handler:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter("%(asctime)s %(levelname)s %(message)s"))
    logger = logging.getLogger("cudarpc")
    logger.addHandler(handler)
    logger.setLevel(level.upper())
    logger.propagate = False  # or an import that configures logging would have each line twice
    # A handler on the root logger would make an import's own `basicConfig` do nothing.
    logging.lastResort = handler
    logging.getLogger().setLevel(level.upper())
    return handler
