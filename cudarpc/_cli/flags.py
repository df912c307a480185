"""The command line: each subcommand's flags and help. It imports nothing slow, so `--help` is instant."""

import argparse
import contextlib
from typing import Any

from cudarpc import __version__
from cudarpc._base.limits import LONGEST_STATUS_TIMEOUT
from cudarpc._cli.errors import Parser

_ADDRESS_HELP = """\
ADDRESS is one of:
  HOST:PORT        any one worker's port, as cudarpc.stats().address gives it
  tcp://HOST:PORT  where the group met: its init_method, or torchrun's master
  file:///PATH     likewise
  env://           the same as tcp://$MASTER_ADDR:$MASTER_PORT"""

_WORKER = """\
Run a worker. It serves the functions that its imports mark with @cudarpc.expose
to any gRPC client that has the token, and prints its address when it is ready.

Under torchrun, or with --init-method, it also joins that group and runs the calls
of its members, until they shut down. Otherwise it serves exposed functions only.

SIGTERM or Ctrl-C drains it: health turns NOT_SERVING, new clients' calls are
refused, and running calls finish. A second signal stops it at once."""

_WORKER_EPILOG = """\
examples:
  cudarpc worker --import model.py --port 50051
  cudarpc worker --name ps --init-method tcp://node1:29500 --rank 1 --world-size 2
  torchrun --nproc-per-node 4 -m cudarpc worker --devices 'cuda:{local_rank}'"""

_RUN = """\
Run a Python program in which torch.distributed.rpc, its autograd,
DistributedOptimizer and RemoteModule are cudarpc's. So they are in every Python
process that it starts. The program and its libraries need no change."""

_RUN_EPILOG = """\
examples:
  cudarpc run train.py --epochs 3
  cudarpc run -m package.train
  torchrun --nproc-per-node 4 -m cudarpc run train.py"""

_STATUS = f"""\
Show the workers of a running group: their lanes, calls, bytes, references and
remat memory. One worker is asked, and it asks the others. The token is needed,
but is never sent.

{_ADDRESS_HELP}"""

_STATUS_EPILOG = """\
columns:
  IN FLIGHT         its calls that others have not answered
  QUEUED, RUNNING   others' calls that it has not started; has not finished
  MADE, SERVED      calls since it started; then their bytes, out and in
  OWNS, HOLDS       values that it keeps for RRefs; RRefs that it has
  CLIENTS           those of SERVED that came from gRPC clients
  REMAT             resident bytes and budget, for each device

exit codes: 0 every worker answered, 3 some did not, 1 none could be asked

examples:
  cudarpc status node1:50051
  cudarpc status tcp://node1:29500 --watch"""

_DOCTOR = f"""\
With no address, check this machine: versions, devices, the token and the network,
and then each lane, between real processes and on the GPU if there is one.

With an address, say whether that worker can be reached from here, and if not, why.
For a rendezvous, do that for each of its workers.

{_ADDRESS_HELP}"""

_DOCTOR_EPILOG = """\
exit codes: 0 no fault, 1 a fault, or with --strict a warning

examples:
  cudarpc doctor
  cudarpc doctor node2:50051
  cudarpc doctor tcp://node1:29500 --json"""


def new_parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="cudarpc",
        description="Run and inspect cudarpc workers. `cudarpc COMMAND --help` describes a command.",
        epilog="Exit codes: 0 success, 1 failure, 2 a wrong command line, 130 Ctrl-C.",
    )
    parser.add_argument("--version", action="version", version=f"cudarpc {__version__}")
    subparsers = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND")
    for add_subcommand in (_add_worker, _add_run, _add_status, _add_doctor):
        subparser = add_subcommand(subparsers)
        subparser.add_argument("--traceback", action="store_true", help="show an error's traceback")
    return parser


def _add_worker(subparsers: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = subparsers.add_parser(
        "worker",
        help="run a worker",
        usage="%(prog)s [--import MODULE ...] [options]",
        description=_WORKER,
        epilog=_WORKER_EPILOG,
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
    add("--rank", type=int, metavar="N", help="(default: RANK, or with no world size a free one)")
    add("--world-size", type=int, metavar="N", help="(default: WORLD_SIZE, or else workers come and go)")
    add("--init-timeout", type=float, metavar="SECONDS", help="wait for the group (default: 300)")
    add("--dead-after", type=float, metavar="SECONDS", help="silence that counts as death (default: 10)")
    add("--transport", choices=["auto", "tcp", "grpc", "nixl"], help="lanes to other workers (default: auto)")

    add = parser.add_argument_group("network").add_argument
    add("--bind-host", metavar="HOST", help="where to listen (default: loopback, or towards the group)")
    add("--advertise-host", metavar="HOST", help="the address to give to others")
    add("--port", type=int, help="for gRPC; LOCAL_RANK is added to it (default: any free one)")
    add("--data-port", type=int, metavar="PORT", help="for the TCP lane, likewise")
    add("--metrics-port", type=int, metavar="PORT", help="for Prometheus, likewise (default: no metrics)")
    add("--metrics-host", default="127.0.0.1", metavar="HOST", help="needs no token (default: %(default)s)")

    _add_security_flags(parser)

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


def _add_run(subparsers: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = subparsers.add_parser(
        "run",
        help="run a program that was written for torch RPC",
        usage="%(prog)s (SCRIPT | -m MODULE) [ARGUMENT ...]",
        description=_RUN,
        epilog=_RUN_EPILOG,
    )
    parser.add_argument(
        "script", nargs=argparse.REMAINDER, metavar="SCRIPT", help="a file, and its arguments"
    )
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module, and its arguments")
    return parser


def _add_status(subparsers: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = subparsers.add_parser(
        "status",
        help="show the workers of a running group",
        usage="%(prog)s [ADDRESS] [options]",
        description=_STATUS,
        epilog=_STATUS_EPILOG,
    )
    add = parser.add_argument
    add("address", nargs="?", default="env://", metavar="ADDRESS", help="(default: env://)")
    add("--json", action="store_true", help="print every field, as one line of JSON")
    add("--stacks", action="store_true", help="also show what each running handler is doing")
    add("--watch", action="store_true", help="repeat until Ctrl-C, even if the group goes away")
    add("--interval", type=_interval, default=1, metavar="SECONDS", help="for --watch (default: 1)")
    _add_timeout_flag(parser)
    _add_security_flags(parser)
    return parser


def _interval(text: str) -> float:
    return _seconds(text, most=24 * 3600)


def _add_doctor(subparsers: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = subparsers.add_parser(
        "doctor",
        help="check this machine, or why a worker cannot be reached",
        usage="%(prog)s [ADDRESS] [options]",
        description=_DOCTOR,
        epilog=_DOCTOR_EPILOG,
    )
    add = parser.add_argument
    add("address", nargs="?", metavar="ADDRESS", help="a worker or a rendezvous")
    add("--json", action="store_true", help="print each finding as a line of JSON")
    add("--strict", action="store_true", help="fail on a warning too")
    _add_timeout_flag(parser)
    _add_security_flags(parser)
    return parser


def _add_security_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("security").add_argument
    add("--token-file", metavar="FILE", help="(default: CUDARPC_TOKEN, or else ~/.config/cudarpc/token)")
    add("--tls-cert", metavar="FILE", help="for mutual TLS: a certificate that the workers trust")
    add("--tls-key", metavar="FILE", help="its private key")
    add("--tls-ca", metavar="FILE", help="the authority that signs the others' certificates")
    add("--trusted-network", action="store_true", help="let traffic between hosts go in the clear")


def _add_timeout_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--timeout", type=_seconds, default=3, metavar="SECONDS", help="for each answer (default: 3)"
    )


def _seconds(text: str, most: float = LONGEST_STATUS_TIMEOUT) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= most:
            return float(text)
    raise argparse.ArgumentTypeError(
        f"must be a number of seconds, above 0 and at most {most:g}, not {text!r}"
    )
