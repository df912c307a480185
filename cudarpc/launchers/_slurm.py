"""Workers on the nodes of a Slurm allocation. Each node's supervisor is a step of the job."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time

from cudarpc._base.errors import RpcError
from cudarpc._base.text import as_text
from cudarpc._rpc.refs.requests import count_of
from cudarpc.launchers._bootstrap import python_command
from cudarpc.launchers._launcher import (
    HostPlan,
    Launcher,
    PathLike,
    launcher_environment,
    numbered_names,
    python_path,
)
from cudarpc.launchers._tether import Invocation, Tethered

_FIRST_REPORT_SECONDS = 2
_REPORT_SECONDS = 30
_RELEASE_SECONDS = 10
_LAUNCH_ADDRESS = ("SLURM_LAUNCH_NODE_IPADDR", 0)
_ASKS_FOR_GPUS = {"gres", "gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task"}
_OURS = {"ntasks", "ntasks-per-node", "no-shell"}

# One task with all that the job has on its node, beside any other step, such as the driver's own.
_STEP = ("--nodes=1", "--ntasks=1", "--ntasks-per-node=1", "--overlap", "--whole", "--cpu-bind=none")
_PLAIN_STREAMS = ("--quiet", "--mpi=none", "--export=ALL")
# They size or bind a task for one worker, or would relabel or redirect the supervisor's messages.
_NOT_FOR_STEPS = {
    *("SLURM_CPUS_PER_TASK", "SRUN_CPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SLURM_GPUS_PER_TASK"),
    *("SLURM_GPUS", "SLURM_GPU_BIND", "SLURM_TRES_BIND", "SLURM_LABELIO", "SLURM_UNBUFFEREDIO"),
    *("SLURM_STDINMODE", "SLURM_STDOUTMODE", "SLURM_STDERRMODE"),
}

# salloc runs this once the job is granted, and gives the job back when it ends.
_HOLDER = "import json, os, sys; print(json.dumps(dict(os.environ)), flush=True); sys.stdin.read()"


class Slurm(Launcher):
    """Starts workers in the Slurm allocation that this process is in, or else in one that it asks for.

    `nodes` is by default all of the allocation's, or 1. The workers are "worker1" and so on, node after node.
    Each sees only its own `gpus_per_worker` GPUs, unless that is 0. `python` is the Python to run there: by
    default this one if it exists there, and else `python3`. `options` are those of `salloc`, such as
    `partition="gpu"`, `cpus_per_task=8` (for each worker) or `exclusive=True`. They apply only to a new
    allocation, which is given back when the cluster closes.
    """

    def __init__(
        self,
        nodes: int | None = None,
        *,
        workers_per_node: int = 1,
        gpus_per_worker: int = 0,
        python: PathLike | None = None,
        **options: object,
    ) -> None:
        self._nodes = None if nodes is None else count_of(nodes, "nodes", least=1)
        self._workers_per_node = count_of(workers_per_node, "workers_per_node", least=1)
        self._gpus_per_worker = count_of(gpus_per_worker, "gpus_per_worker", least=0)
        self._python = python_path(python)
        self._options = {key.replace("_", "-"): value for key, value in options.items()}
        for key, value in self._options.items():
            if key in _OURS:
                raise ValueError(f"Slurm cannot take the option {key!r}. Give nodes and workers_per_node")
            if not isinstance(value, str | int | os.PathLike | None):
                raise TypeError(f"The option {key!r} must be a string, an integer or True, not {value!r}")

    def _names(self) -> list[str]:
        job = launcher_environment()
        count = self._nodes or (len(_nodes_of(job)) if "SLURM_JOB_ID" in job else 1)
        return numbered_names(count * self._workers_per_node)

    def _plan(self, held: contextlib.ExitStack) -> list[HostPlan]:
        job = launcher_environment()
        if "SLURM_JOB_ID" not in job:
            job = held.enter_context(contextlib.closing(_Allocation(self._salloc(), job))).wait()
        nodes, names, each = _nodes_of(job), self._names(), self._workers_per_node
        if len(nodes) * each < len(names):
            raise ValueError(f"nodes is {self._nodes}, but Slurm job {job['SLURM_JOB_ID']} has {len(nodes)}")
        environment = {key: value for key, value in job.items() if key not in _NOT_FOR_STEPS}
        python = python_command(self._python and os.path.expanduser(self._python))
        srun = ["srun", "--job-name=cudarpc", *_STEP, *_PLAIN_STREAMS]
        return [
            HostPlan(
                f"the node {node!r}",
                Invocation([*srun, f"--nodelist={node}", *python], environment),
                names[index * each : (index + 1) * each],
                self._gpus_per_worker,
                route_variable=_LAUNCH_ADDRESS,
            )
            for index, node in enumerate(nodes[: len(names) // each])
        ]

    def _salloc(self) -> list[str]:
        options: dict[str, object] = {"job-name": "cudarpc", "no-kill": True}  # it outlives a node
        if self._gpus_per_worker and not _ASKS_FOR_GPUS & set(self._options):
            options["gres"] = f"gpu:{self._gpus_per_worker * self._workers_per_node}"
        options |= self._options | {"nodes": self._nodes or 1, "ntasks-per-node": self._workers_per_node}
        given = {key: value for key, value in options.items() if value is not None and value is not False}
        flags = [f"--{key}" if value is True else f"--{key}={value}" for key, value in given.items()]
        return ["salloc", *flags, sys.executable, "-I", "-S", "-c", _HOLDER]


class _Allocation:
    """A job that `salloc` holds for as long as this process lives. SIGHUP makes it cancel the job."""

    def __init__(self, argv: list[str], environment: dict[str, str]) -> None:
        self._environment = environment
        self._output = b""
        self._settled = threading.Event()
        invocation = Invocation(argv, environment, ending=signal.SIGHUP)
        self._salloc = Tethered(invocation, self._on_stdout, self._on_stderr, self._settled.set)

    def wait(self) -> dict[str, str]:
        """The variables of the job, once it runs. It reports on the wait meanwhile."""
        self._salloc.start()
        began, pause = time.monotonic(), _FIRST_REPORT_SECONDS
        while not self._settled.wait(pause):
            pause = min(2 * pause, _REPORT_SECONDS)
            waited = f"cudarpc has waited {time.monotonic() - began:.0f} s for Slurm"
            print(f"{waited}: {self._state()}. Ctrl-C cancels the job", file=sys.stderr, flush=True)
        if not self._granted():
            raise RpcError(f"Slurm did not grant the job. {self._salloc.quotation()}")
        variables: dict[str, str] = json.loads(self._output.splitlines()[-1])
        return variables

    def close(self) -> None:
        self._salloc.end(_RELEASE_SECONDS if self._granted() else 0)

    def _granted(self) -> bool:
        return self._output.endswith(b"}\n")

    def _state(self) -> str:
        job = re.search(r"job allocation (\d+)", self._salloc.quotation())
        if job is None:
            return "salloc has no job yet"
        with contextlib.suppress(RpcError):
            shown = "--format=job %i is %T (%r), and is expected to start at %S"
            state = _ask(["squeue", "--noheader", f"--jobs={job[1]}", shown], self._environment)
            return state.strip().removesuffix(", and is expected to start at N/A")
        return f"job {job[1]} has not started"

    def _on_stdout(self, data: bytes) -> None:
        self._output += data
        if self._granted():
            self._settled.set()

    def _on_stderr(self, data: bytes) -> None:
        self._salloc.note(data)


def _nodes_of(job: dict[str, str]) -> list[str]:
    return _ask(["scontrol", "show", "hostnames"], job).split()


def _ask(argv: list[str], environment: dict[str, str]) -> str:
    try:
        done = subprocess.run(argv, env=environment, stdin=subprocess.DEVNULL, capture_output=True)
    except OSError as error:
        raise RpcError(f"Slurm's {argv[0]} cannot be run: {error.strerror}") from None
    if done.returncode:
        raise RpcError(f"{' '.join(argv)} failed. It printed: {as_text(done.stderr).strip()}")
    return as_text(done.stdout)
