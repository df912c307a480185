"""A cluster's processes: its hosts, and what each worker is told there. It knows nothing of the group."""

import concurrent.futures
import contextlib
import copy
import functools
import itertools
import os
import socket
import sys
import threading
import time
from collections.abc import Mapping

import torch.distributed as dist

from cudarpc._base import addresses
from cudarpc._base.addresses import LOOPBACK
from cudarpc._base.errors import RpcError
from cudarpc._base.options import RpcOptions
from cudarpc.launchers._child import Inheritance, Orders, importable_main
from cudarpc.launchers._host import Host, WorkerProcess
from cudarpc.launchers._launcher import DRIVER, HostPlan, Launcher
from cudarpc.launchers._messages import GPU_VARIABLE, HostFacts
from cudarpc.launchers._output.printer import Printer

_RELEASE_SECONDS = 10
_EXIT_SECONDS_PER_WORKER = 0.5
_PROBES_AT_ONCE = 32
_FLUSH_SECONDS = 1


class Fleet:
    """The hosts and processes of a cluster. After construction, `end` is owed."""

    def __init__(
        self, options: dict[str, RpcOptions], variables: dict[str, dict[str, str]], printer: Printer | None
    ) -> None:
        """`options` has every worker by rank, and the driver first."""
        self._options = options
        self._variables = variables
        self._printer = printer
        self._flushes = itertools.count(1)
        self._ranks = {name: rank for rank, name in enumerate(options)}
        self._main = importable_main()
        self._held = contextlib.ExitStack()
        self._hosts: dict[str, Host] = {}
        """By the name of each of its workers."""
        self._facts: list[HostFacts] = []
        self._lock = threading.Lock()
        self._ending = threading.RLock()
        self.is_ending = False
        self.processes: dict[str, WorkerProcess] = {}
        listener = socket.create_server((LOOPBACK, 0), backlog=socket.SOMAXCONN)
        self._store_port: int = listener.getsockname()[1]
        self._store: dist.Store | None = dist.TCPStore(
            LOOPBACK, self._store_port, None, True, multi_tenant=True, master_listen_fd=listener.detach()
        )

    def connect(self, launcher: Launcher) -> None:
        """Start the supervisors, all at once, and wait for them."""
        for plan in launcher._plan(self._held):
            self._connect(plan)
        self._facts = [host.wait_until_ready(self._require_hosts) for host in self._distinct_hosts()]
        plans, own = [host.plan for host in self._distinct_hosts()], [facts.address for facts in self._facts]
        with concurrent.futures.ThreadPoolExecutor(_PROBES_AT_ONCE) as threads:
            for plan, public in zip(plans, threads.map(launcher._public_address, plans, own), strict=True):
                for options in (self._options[name] for name in plan.names):
                    options.advertise_host = options.advertise_host or public

    def driver_options(self) -> RpcOptions:
        here = addresses.host_id()
        elsewhere = [
            self._options[host.plan.names[0]].advertise_host or facts.address
            for host, facts in zip(self._distinct_hosts(), self._facts, strict=True)
            if facts.host_id != here
        ]
        address = addresses.address_from_environment() or addresses.address_towards(elsewhere)
        return self._joining_options(DRIVER, self._store_port, address or LOOPBACK)

    def start(self, name: str) -> None:
        """Start a worker, and first its host's supervisor if that has been lost."""
        with self._lock:
            if self.is_ending:
                raise RpcError(f"Worker {name!r} cannot be started, because the cluster has shut down")
            if self._hosts[name].has_ended:
                self._connect(self._hosts[name].plan).shows_output = True
            host = self._hosts[name]
        facts = host.wait_until_ready()
        beside_driver = facts.host_id == addresses.host_id()
        port = self._store_port if beside_driver else facts.store_port
        sharing = zip(self._distinct_hosts(), self._facts, strict=True)
        neighbors = sum(len(each.plan.names) for each, its in sharing if its.host_id == facts.host_id)
        orders = Orders(
            name,
            self._ranks[name],
            len(self._ranks),
            self._joining_options(name, port, facts.address),
            max(neighbors + beside_driver, len(host.plan.names)),
            Inheritance(os.getcwd(), sys.path, sys.argv, self._main) if host.plan.is_local else None,
        )
        self.processes[name] = host.start(orders, self._variables_of(name, host, facts))

    def show_output(self) -> None:
        for host in self._distinct_hosts():
            host.shows_output = True

    def flush_output(self) -> None:
        """Show what the workers have printed so far, unless that takes long."""
        if self._printer is None:
            return
        number, deadline = next(self._flushes), time.monotonic() + _FLUSH_SECONDS
        hosts = self._distinct_hosts()
        for host in hosts:
            host.send("flush_output", number)
        for host in hosts:
            host.wait_briefly(
                functools.partial(host.has_flushed, number), max(0.0, deadline - time.monotonic())
            )
        self._printer.flush(max(0.0, deadline - time.monotonic()))

    def end(self, timeout: float) -> None:
        """Give the workers `timeout` seconds to exit, kill the rest, and give back what was reserved.

        Python takes long to exit with torch loaded, so a crowded host gets longer, unless `timeout` is 0.
        """
        with self._lock:
            self.is_ending = True
        crowd = max((len(host.plan.names) for host in self._distinct_hosts()), default=0)
        deadline = time.monotonic() + (timeout and timeout + crowd * _EXIT_SECONDS_PER_WORKER)
        try:
            for process in list(self.processes.values()):
                process.host.wait_briefly(process.has_exited, max(0.0, deadline - time.monotonic()))
        finally:
            for host in self._distinct_hosts():
                host.release()
            with self._ending, self._held:
                deadline = time.monotonic() + _RELEASE_SECONDS
                for host in self._distinct_hosts():
                    host.end(max(0.0, deadline - time.monotonic()))
            self._store = None

    def _distinct_hosts(self) -> list[Host]:
        return list(dict.fromkeys(self._hosts.values()))

    def _require_hosts(self) -> None:
        for host in self._distinct_hosts():
            host.require_running()

    def _connect(self, plan: HostPlan) -> Host:
        own = [self._variables.get(name, {}) for name in plan.names]
        common = {key: value for key, value in own[0].items() if all(each.get(key) == value for each in own)}
        if plan.gpus_per_worker and any(GPU_VARIABLE in each.keys() - common.keys() for each in own):
            raise ValueError(
                f"gpus_per_worker divides the GPUs that {GPU_VARIABLE} lists, so env must give the same "
                f"list to all workers of {plan.label}"
            )
        host = Host(plan, common, self._store_port, self._options[plan.names[0]].init_timeout, self._printer)
        self._hosts |= dict.fromkeys(plan.names, host)
        host.connect()
        return host

    def _joining_options(self, name: str, store_port: int, address: str) -> RpcOptions:
        options = copy.deepcopy(self._options[name])
        options.init_method = f"tcp://{LOOPBACK}:{store_port}"
        if any(facts.host_id != addresses.host_id() for facts in self._facts):
            if options.bind_host and addresses.is_wildcard(options.bind_host):
                options.advertise_host = options.advertise_host or address
            options.bind_host = options.bind_host or address
        return options

    def _variables_of(self, name: str, host: Host, facts: HostFacts) -> Mapping[str, str | None]:
        plan = host.plan
        variables: dict[str, str | None] = {}
        if plan.is_local:  # this process's may have changed since the supervisor got them
            then = plan.invocation.environment
            keys = {*then, *os.environ}
            variables = {key: os.environ.get(key) for key in keys if os.environ.get(key) != then.get(key)}
        variables |= self._variables.get(name, {})
        if each := plan.gpus_per_worker:
            if len(facts.gpus) < each * len(plan.names):
                raise RpcError(
                    f"The workers of {plan.label} need {each * len(plan.names)} GPUs, "
                    f"but they can see {len(facts.gpus)}"
                )
            first = plan.names.index(name) * each
            variables[GPU_VARIABLE] = ",".join(facts.gpus[first : first + each])
        return variables
