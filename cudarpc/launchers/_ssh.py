"""Workers on hosts that `ssh` can log in to."""

import contextlib
import os
import shlex
import socket
import subprocess
from collections.abc import Iterable

from cudarpc._base import addresses
from cudarpc._rpc.refs.requests import count_of
from cudarpc.launchers._bootstrap import python_command
from cudarpc.launchers._launcher import (
    HostPlan,
    Launcher,
    PathLike,
    launcher_environment,
    numbered_names,
    python_path,
    words,
)
from cudarpc.launchers._tether import Invocation

# Whatever the user's config says: a terminal would echo the token, and its command would clash with ours.
_REQUIRED = ("-T", "-o", "RemoteCommand=none")
_SERVER_ADDRESS = ("SSH_CONNECTION", 2)


class SSH(Launcher):
    """Starts workers through the system's `ssh`, so your config, agent, jump hosts and known hosts apply.

    The workers are "worker1" and so on, host after host. Each sees only its own `gpus_per_worker` GPUs,
    unless that is 0. `python` is the Python to run there: by default this one if it exists there, and else
    `python3`. `ssh_options` are further arguments of `ssh`, such as `["-p", "2222"]`.
    """

    def __init__(
        self,
        hosts: Iterable[str],
        *,
        workers_per_host: int = 1,
        gpus_per_worker: int = 0,
        python: PathLike | None = None,
        ssh_options: Iterable[PathLike] = (),
    ) -> None:
        self._hosts = [host.strip() for host in words(hosts, "hosts")]
        if not self._hosts or not all(self._hosts):
            raise ValueError(f"hosts must name at least one host, and none may be empty: {self._hosts}")
        if len(set(self._hosts)) < len(self._hosts):
            raise ValueError(f"hosts has one host twice: {self._hosts}. Use workers_per_host")
        self._workers_per_host = count_of(workers_per_host, "workers_per_host", least=1)
        self._gpus_per_worker = count_of(gpus_per_worker, "gpus_per_worker", least=0)
        self._python = python_path(python)
        self._options = words(ssh_options, "ssh_options")

    def _names(self) -> list[str]:
        return numbered_names(len(self._hosts) * self._workers_per_host)

    def _plan(self, held: contextlib.ExitStack) -> list[HostPlan]:
        python, *arguments = python_command(self._python)
        home = "~/" if python.startswith("~/") else ""  # the only part that the remote shell may expand
        remote = f"exec {home}{shlex.join([python.removeprefix(home), *arguments])}"
        ssh, names, each = ["ssh", *_REQUIRED, *self._options, "--"], self._names(), self._workers_per_host
        return [
            HostPlan(
                f"the host {host!r}",
                Invocation([*ssh, host, remote], launcher_environment(), keeps_terminal=True),
                names[index * each : (index + 1) * each],
                self._gpus_per_worker,
                route_variable=_SERVER_ADDRESS,
            )
            for index, host in enumerate(self._hosts)
        ]

    def _public_address(self, plan: HostPlan, address: str) -> str | None:
        """A cloud's machine knows only its private address. The user's ssh knows the public one."""
        _, *arguments = plan.invocation.argv
        shown = subprocess.run(["ssh", "-G", *arguments], stdin=subprocess.DEVNULL, capture_output=True)
        config = dict(line.partition(" ")[::2] for line in os.fsdecode(shown.stdout).splitlines())
        if not {"hostname", "port"} <= config.keys() or {"proxyjump", "proxycommand"} & config.keys():
            return None
        try:
            dialled = [str(each[4][0]) for each in socket.getaddrinfo(config["hostname"], None)]
        except OSError:
            return None
        if address in dialled or addresses.is_loopback(dialled[0]):
            return None
        return None if addresses.accepts_connections(address, int(config["port"])) else dialled[0]
