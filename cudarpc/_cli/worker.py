"""`cudarpc worker`: from flags and a launcher's variables to a worker."""

import argparse
import logging
import os
from pathlib import Path
from typing import Any

from cudarpc._cli import credentials, importing, lifetime, metrics_server
from cudarpc._cli.errors import UsageError, printable
from cudarpc._devices.bounds import require_present
from cudarpc._options import RpcOptions
from cudarpc._serving import registry
from cudarpc._worker import check_name, meeting_of, set_remat_budget
from cudarpc.agent._auth import read_token_file

_DESCRIPTION = """\
Run a worker. It serves the functions that its imports mark with @cudarpc.expose
to any gRPC client that has the token, and prints its address when it is ready.

Under torchrun, or with --init-method, it also joins that group and runs the calls
of its members, until they shut down. Otherwise it serves exposed functions only.

SIGTERM or Ctrl-C drains it: health turns NOT_SERVING, new clients' calls are
refused, and running calls finish. A second signal stops it at once."""

_EXAMPLES = """\
examples:
  cudarpc worker --import model.py --port 50051
  cudarpc worker --name ps --init-method tcp://node1:29500 --rank 1 --world-size 2
  torchrun --nproc-per-node 4 -m cudarpc worker --devices 'cuda:{local_rank}'"""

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
)


def add_parser(subparsers: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = subparsers.add_parser(
        "worker",
        help="run a worker",
        usage="%(prog)s [--import MODULE ...] [options]",
        description=_DESCRIPTION,
        epilog=_EXAMPLES,
    )
    many: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}

    add = parser.add_argument_group("what it serves").add_argument
    add(
        "--import",
        dest="imports",
        metavar="MODULE",
        help="modules, also in this folder, or .py files",
        **many,
    )
    add("--exposed-only", action="store_true", help="join no group even under torchrun; unpickle nothing")
    add("--name", default="worker{rank}", help="may hold {rank} and {local_rank} (default: %(default)s)")

    add = parser.add_argument_group("group").add_argument
    add("--init-method", metavar="URL", help="tcp://HOST:PORT, file:///PATH or env://")
    add("--rank", type=int, metavar="N", help="(default: RANK)")
    add("--world-size", type=int, metavar="N", help="(default: WORLD_SIZE, or else workers come and go)")
    add("--init-timeout", type=float, metavar="SECONDS", help="wait for the group (default: 300)")
    add("--dead-after", type=float, metavar="SECONDS", help="silence that counts as death (default: 10)")
    add("--transport", choices=["auto", "tcp", "grpc"], help="lanes to other workers (default: auto)")

    add = parser.add_argument_group("network").add_argument
    add("--bind-host", metavar="HOST", help="where to listen (default: loopback, or towards the group)")
    add("--advertise-host", metavar="HOST", help="the address to give to others")
    add("--port", type=int, help="for gRPC; LOCAL_RANK is added to it (default: any free one)")
    add("--data-port", type=int, metavar="PORT", help="for the TCP lane, likewise")
    add("--metrics-port", type=int, metavar="PORT", help="for Prometheus, likewise (default: no metrics)")
    add("--metrics-host", default="127.0.0.1", metavar="HOST", help="needs no token (default: %(default)s)")

    credentials.add_flags(parser)

    add = parser.add_argument_group("resources").add_argument
    add("--devices", metavar="DEVICE", help="such as cuda:0 cuda:1, or 'cuda:{local_rank}'", **many)
    add("--remat-budget", metavar="SIZE", help="for each device, or with none for the CPU; such as 2GiB")
    add("--num-worker-threads", type=int, metavar="N", help="handlers that run at once (default: 16)")
    add("--max-message-bytes", metavar="SIZE", help="the largest request or result (default: 64GiB)")
    add("--max-inflight-bytes", metavar="SIZE", help="requests that may be queued (default: 256MiB)")
    add("--rpc-timeout", type=float, metavar="SECONDS", help="for its calls and silent clients (default: 60)")

    add = parser.add_argument_group("running").add_argument
    add("--drain-timeout", type=float, default=30, metavar="SECONDS", help="0 is no limit (default: 30)")
    levels = ["debug", "info", "warning", "error"]
    add("--log-level", type=str.lower, choices=levels, default="info", help="on stderr (default: info)")
    return parser


def run(arguments: argparse.Namespace) -> int:
    try:
        name, rank, world_size, options = _settings(arguments)
    except (TypeError, ValueError) as error:
        raise UsageError(_in_terms_of_flags(str(error))) from error
    _log_to_stderr(arguments.log_level)
    require_present(tuple(options.devices), "--devices")
    set_remat_budget(options)  # now, for the models that the imports load
    with metrics_server.starting(arguments.metrics_host, arguments.metrics_port, _variable("LOCAL_RANK")):
        for listed in arguments.imports:
            importing.load(listed)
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

    meeting = meeting_of(options, -1 if arguments.rank is None else arguments.rank, arguments.world_size)
    rank = _variable("RANK") if options.exposed_only else meeting.rank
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
    return name, meeting.rank, meeting.world_size, options


def _variable(name: str) -> int:
    text = os.environ.get(name, "").strip() or "0"
    if not text.isdecimal():
        raise ValueError(f"{name} must be a whole number, not {text!r}")
    return int(text)


def _in_terms_of_flags(message: str) -> str:
    if message.startswith("init_rpc needs a rank"):
        return "A worker in a group needs --rank, or with env:// the variable RANK"
    subject, _, rest = message.partition(" ")
    if subject in (*_OPTIONS, "devices", "rank", "world_size"):
        return f"--{subject.replace('_', '-')} {rest}"
    return message


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        """An exception's text may come from a client."""
        lines = super().format(record).split("\n")
        return "\n".join(" " * (len(line) - len(line.lstrip(" "))) + printable(line) for line in lines)


def _log_to_stderr(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter("%(asctime)s %(levelname)s %(message)s"))
    logger = logging.getLogger("cudarpc")
    logger.addHandler(handler)
    logger.setLevel(level.upper())
    logger.propagate = False  # or an import that configures logging would have each line twice
