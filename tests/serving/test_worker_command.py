"""`cudarpc worker`. Most tests run its `main` in a puppet, which starts faster than a new Python."""

import os
import re
import signal
import sys
import textwrap

import grpc
import pytest
import trustme

import cudarpc
from tests import handlers, internals
from tests.programs.conftest import python  # noqa: F401
from tests.puppets import TOKEN, eventually, free_port
from tests.serving.client import failure, result_of

MODEL = """
    import os, pathlib, time, cudarpc

    budget_at_import = cudarpc.remat.get_budget("cpu")

    @cudarpc.expose
    def facts():
        return {"name": cudarpc.get_worker_info().name, "module": __name__, "budget": budget_at_import}

    @cudarpc.expose
    def held():
        pathlib.Path("started").touch()
        while not os.path.exists("release"):
            time.sleep(0.005)
        return "finished"

    @cudarpc.expose
    def fail(text):
        raise OSError(text)
"""


def run_main(arguments, directory, output, environment):
    from tests.internals import main

    os.chdir(directory)
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.stdout, sys.stderr = open(f"{output}.out", "w"), open(f"{output}.err", "w", buffering=1)  # noqa: SIM115
    try:
        return main(arguments)
    except SystemExit as exit:
        return exit.code
    finally:
        sys.stdout.flush()


class Command:
    def __init__(self, servers, directory, arguments, environment):
        self.puppet = servers.stage.puppet()
        self._servers = servers
        self._output = directory / str(self.puppet.pid)
        environment = {"CUDARPC_TOKEN": TOKEN} | environment
        self.puppet.start(run_main, list(map(str, arguments)), directory, self._output, environment)

    def text(self, name):
        path = self._output.with_suffix(f".{name}")
        return path.read_text() if path.exists() else ""

    def client(self, **more):
        eventually(lambda: self.text("out") or self.puppet.finished(), "the ready line")
        ready = re.match(r"\S+ is ready at 127.0.0.1:(\d+)", self.text("out"))
        assert ready, self.text("err")
        return self._servers.client(int(ready[1]), **more)

    def exit_code(self):
        try:
            return self.puppet.result()
        except EOFError:  # it did not return, but ended its process
            self.puppet._process.join()
            return self.puppet._process.exitcode


@pytest.fixture
def command(servers, tmp_path):
    (tmp_path / "model.py").write_text(textwrap.dedent(MODEL))
    return lambda *arguments, **environment: Command(servers, tmp_path, arguments, environment)


@pytest.fixture
def busy(command, tmp_path):
    """Starts a worker that is in the middle of a call."""

    def start(*flags):
        worker = command("worker", "--import", "model", *flags)
        client = worker.client()
        call = client.start("held")
        eventually((tmp_path / "started").exists)
        return worker, client, call

    return start


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_a_signal_drains_it(busy, tmp_path, number, code):
    worker, client, call = busy()
    assert worker.text("out") == f"worker0 is ready at 127.0.0.1:{client.port}, exposing facts, fail, held\n"
    assert client.health() == "SERVING"
    worker.puppet.signal(number)
    eventually(lambda: client.health() == "NOT_SERVING")
    assert failure(client.call, "facts")[0] == "UNAVAILABLE"
    (tmp_path / "release").touch()
    assert result_of(call) == "finished"
    assert worker.exit_code() == code
    assert [line.split(" ", 2)[2] for line in worker.text("err").splitlines()][1:] == [
        "INFO 'worker0' is draining",
        "INFO Worker 'worker0' is stopping, because it was told to stop, and has drained",
    ]


@pytest.mark.parametrize("cause", ["a second signal", "--drain-timeout of 0.1 s"])
def test_a_drain_can_be_cut_short(busy, cause):
    worker, client, call = busy("--drain-timeout", 0 if "signal" in cause else 0.1)
    worker.puppet.signal(signal.SIGTERM)
    if "signal" in cause:
        eventually(lambda: client.health() == "NOT_SERVING")
        worker.puppet.signal(signal.SIGTERM)
    assert worker.exit_code() == 1
    assert worker.text("err").endswith(f"error: Calls were still under way, and were cut off by {cause}\n")
    assert failure(call.result)[0] == "UNAVAILABLE"


def test_flags_reach_the_worker(command, tmp_path):
    authority, port = trustme.CA(), free_port()
    tls = handlers.tls_options(tmp_path, authority)
    (tmp_path / "token").write_bytes(b"from the file\r\n")
    (tmp_path / "token").chmod(0o600)
    worker = command(
        *("worker", "--import", "model.py", "--exposed-only", "--name", "gpu{rank}.{local_rank}"),
        *("--port", port - 1, "--remat-budget", "2 MiB", "--devices", "cpu", "--token-file", "token"),
        *("--tls-cert", tls.cert, "--tls-key", tls.key, "--tls-ca", tls.ca),
        **{"RANK": "5", "LOCAL_RANK": "1", "WORLD_SIZE": "8", "MASTER_ADDR": "127.0.0.1"},
    )
    pems = [(tmp_path / f"{name}.pem").read_bytes() for name in ("ca", "key", "cert")]
    client = worker.client(token="from the file", credentials=grpc.ssl_channel_credentials(*pems))
    assert client.port == port
    assert client.call("facts") == {"name": "gpu5.1", "module": "model", "budget": 2 << 20}


def test_a_clients_text_stays_text_in_the_log(command):
    worker = command("worker", "--import", "model")
    assert failure(worker.client().call, "fail", "\x1b[2J")[0] == "UNKNOWN"
    assert worker.text("err").endswith("    raise OSError(text)\nOSError: \\x1b[2J\n")


@pytest.mark.parametrize(
    ("target", "module"),
    [
        ("my folder/net-2.py", "net-2"),
        ("package/net.py", "package.net"),
        ("package.net", "package.net"),
        ("json, package.net,", "package.net"),
        ("a,b/net.py", "net"),
        ("whole/", "whole"),
    ],
)
def test_imports_as_people_type_them(command, tmp_path, target, module):
    for path in ("my folder/net-2.py", "package/net.py", "whole/__init__.py", "a,b/net.py"):
        (tmp_path / path).parent.mkdir()
        (tmp_path / path).write_text(textwrap.dedent(MODEL))
    (tmp_path / "package/__init__.py").touch()
    client = command("worker", "--import", target, "json", "--import", target).client()
    assert client.call("facts")["module"] == module


@pytest.mark.parametrize(
    ("flags", "code", "text"),
    [
        ("", 2, "There is nothing to serve"),
        ("--token secret", 2, "unrecognized arguments: --token secret. See `cudarpc worker --help`"),
        ("--port 70000", 2, "--port must be from 0 to 65535, not 70000"),
        ("--port x", 2, "argument --port: invalid int value"),
        ("--remat-budget lots", 2, "--remat-budget must be a size"),
        ("--devices gpu0", 2, "--devices has 'gpu0', which is not a device"),
        ("--drain-timeout nan", 2, "--drain-timeout must be at least 0"),
        ("--name a/b", 2, "A worker's name is"),
        ("--tls-cert model.py", 2, "TLS needs all of"),
        ("--init-method tcp://127.0.0.1:1 --world-size 2", 2, "needs --rank"),
        ("--rank 0", 2, "needs the environment variable MASTER_ADDR"),
        ("--exposed-only --rank 1", 2, "--exposed-only joins no group"),
        ("--devices cuda:63,cuda:62", 1, "--devices has cuda:62, but this process sees"),
        ("--token-file absent", 1, "Cannot use the token file absent: No such file"),
        ("--token-file sub", 1, "The token file TMP/sub is a directory"),
        ("--import model:facts", 1, "give only model, and use @cudarpc.expose"),
        ("--import json,absent", 1, "there is no module 'absent',"),
        ("--import absent.module", 1, "there is no module 'absent', either installed or in /"),
        ("--import absent.py", 1, "there is no file /"),
        ("--import broken", 1, "ModuleNotFoundError: No module named 'absent' (TMP/broken.py, line 2)"),
        ("--import garbled.py", 1, "SyntaxError: '(' was never closed (garbled.py, line 1)"),
        ("--import quits.py", 1, "SystemExit: 0"),
        ("--import sub/os.py", 1, "another module is named 'os'"),
        ("--import model copied", 1, "The name 'facts' is exposed already, by model.facts"),
    ],
)
def test_a_mistake_gets_one_line(command, tmp_path, flags, code, text):
    (tmp_path / "sub").mkdir()
    sources = {"broken": "\nimport absent", "garbled": "(", "quits": "raise SystemExit(0)", "sub/os": ""}
    for name, source in (sources | {"copied": textwrap.dedent(MODEL)}).items():
        (tmp_path / f"{name}.py").write_text(source)
    worker = command("worker", *flags.split())
    assert worker.exit_code() == code
    (line,) = worker.text("err").splitlines()
    assert re.match("cudarpc worker: error: ", line)
    assert text.replace("TMP", str(tmp_path)) in line


def test_a_port_that_is_taken(command):
    port = command("worker", "--import", "model").client().port
    second = command("worker", "--import", "model", "--port", port)
    assert second.exit_code() == 1
    assert f"port {port}: Address already in use" in second.text("err")


def test_version_and_help(command):
    outcomes = [command(*arguments) for arguments in (["--version"], ["worker", "--help"], [])]
    assert [each.exit_code() for each in outcomes] == [0, 0, 2]
    assert outcomes[0].text("out") == f"cudarpc {cudarpc.__version__}\n"
    assert "--drain-timeout SECONDS" in outcomes[1].text("out")
    assert "run a worker" in outcomes[2].text("err")


def test_ctrl_c_while_torch_is_imported_is_quiet(python):  # noqa: F811
    python.write("torch.py", "import os, signal; os.kill(os.getpid(), signal.SIGINT)")
    start = "signal.signal(signal.SIGINT, signal.default_int_handler); _cli.main(['worker'])"
    python.run("-c", f"import signal; from cudarpc import _cli; {start}", status=130)
    assert python.stderr == ""


def test_the_installed_command_gives_ctrl_c_back_to_python(servers):
    def start():
        command, doctor = internals.module("_cli"), internals.module("_cli.doctor")
        signal.signal(signal.SIGINT, signal.default_int_handler)
        doctor.run = lambda _arguments: signal.getsignal(signal.SIGINT) is signal.default_int_handler
        return command.main(["doctor"])

    assert servers.stage.puppet().run(start) is True


def member(command, stage, rank, world_size):
    group = ("--init-method", stage.options["init_method"], "--rank", rank, "--world-size", world_size)
    return command("worker", "--import", "model", *group)


def test_in_a_group_it_serves_until_the_others_shut_down_and_one_may_leave_sooner(command, servers, tmp_path):
    stays, leaves = (member(command, servers.stage, rank, 3) for rank in (1, 2))
    main = servers.stage.joined("main", 0, 3)
    client = leaves.client()
    main.start(cudarpc.rpc_sync, "worker2", lambda: sys.modules["model"].held())
    eventually((tmp_path / "started").exists)
    leaves.puppet.signal(signal.SIGTERM)
    eventually(lambda: client.health() == "NOT_SERVING")
    (tmp_path / "release").touch()
    assert (main.result(), leaves.exit_code()) == ("finished", 0)

    assert stays.client().call("facts")["name"] == "worker1"
    assert main.run(cudarpc.rpc_sync, "worker1", os.getpid) == stays.puppet.pid
    main.run(cudarpc.shutdown)
    assert stays.exit_code() == 0
    assert "WARNING" not in stays.text("err") + "".join(main.log())


def test_a_worker_that_was_declared_dead_rejoins_and_the_others_stay(command, servers):
    main = servers.stage.joined("main", 0, None, dead_after=1)
    flags = ("--init-method", servers.stage.options["init_method"], "--dead-after", 1)
    stays, frozen = (command("worker", "--name", name, *flags) for name in ("stays", "frozen"))
    main.run(cudarpc.wait_for_workers, ["stays", "frozen"])
    main.run(lambda: handlers.keep("refs", [cudarpc.remote(name, int) for name in ("stays", "frozen")]))
    main.run(lambda: [each.to_here() for each in handlers.kept["refs"]])
    frozen.puppet.signal(signal.SIGSTOP)
    main.run(eventually, lambda: "frozen" not in handlers.worker_names())
    frozen.puppet.signal(signal.SIGCONT)
    main.run(cudarpc.wait_for_workers, ["frozen"])
    assert main.run(cudarpc.rpc_sync, "frozen", os.getpid) == frozen.puppet.pid
    with pytest.raises(cudarpc.ReferenceLostError, match="has been restarted"):
        main.run(lambda: handlers.kept["refs"][1].to_here())
    assert main.run(lambda: handlers.kept["refs"][0].to_here()) == 0
    assert "rejoins" in frozen.text("err") and "rejoins" not in stays.text("err")


def test_a_worker_that_was_declared_dead_while_it_joined_rejoins(command, servers):
    main = servers.stage.joined("main", 0, None, dead_after=1)
    slow = servers.stage.joined("slow", 1, None, dead_after=1)
    slow.run(lambda: handlers.keep("hold", cudarpc.testing.held(to="main")))
    slow.run(lambda: handlers.kept["hold"].__enter__() and None)  # so nobody is welcomed
    flags = ("--init-method", servers.stage.options["init_method"], "--dead-after", 1)
    late = command("worker", "--name", "late", *flags)
    slow.run(eventually, lambda: len(internals.agent().roster.directory.members) == 3)
    late.puppet.signal(signal.SIGSTOP)
    assert not late.text("out")
    main.run(eventually, lambda: "late" not in handlers.worker_names())
    slow.run(lambda: handlers.kept["hold"].__exit__(None, None, None))
    late.puppet.signal(signal.SIGCONT)
    main.run(cudarpc.wait_for_workers, ["late"], 20)
    assert main.run(cudarpc.rpc_sync, "late", os.getpid) == late.puppet.pid


def test_a_signal_ends_the_wait_for_a_group(command, servers):
    worker = member(command, servers.stage, 0, 2)
    eventually(lambda: "is joining the group" in worker.text("err"))
    worker.puppet.signal(signal.SIGTERM)
    assert (worker.exit_code(), worker.text("out")) == (0, "")


def test_under_torchrun(python, servers):  # noqa: F811
    python.environment["CUDARPC_TOKEN"] = TOKEN
    python.write("model.py", MODEL)
    launcher = python.start(
        *("-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"),
        *(f"--master-port={free_port()}", "-m", "cudarpc", "worker", "--import", "model"),
    )
    try:
        ready = sorted(
            re.match(r"(\w+) is ready at .*:(\d+)", launcher.stdout.readline()).groups() for _ in range(2)
        )
        assert [servers.client(port).call("facts")["name"] for _, port in ready] == ["worker0", "worker1"]
    finally:
        launcher.terminate()  # which it passes on
        log = launcher.communicate(timeout=60)[1]
    assert "'worker0' is connected to 'worker1'" in log
    assert log.count("is draining") == 2


CHATTY = """
    import logging, cudarpc

    {configure}
    logging.getLogger("app").info("loading")

    @cudarpc.expose
    def chat():
        print("a print")
        logging.info("a log line")
        logging.debug("a detail")
"""


@pytest.mark.parametrize("configure", ["", "logging.basicConfig(format='own: %(message)s')"])
def test_a_handlers_prints_and_log_lines_come_out_at_once(command, tmp_path, configure):
    (tmp_path / "chatty.py").write_text(textwrap.dedent(CHATTY).format(configure=configure))
    worker = command("worker", "--import", "chatty")
    worker.client().call("chat")
    assert worker.text("out").endswith("a print\n")
    lines = [re.sub(r"^\S+ \S+ INFO", "ours:", line) for line in worker.text("err").splitlines()]
    assert [line for line in lines if "listens at" not in line] == [
        f"{'own' if configure else 'ours'}: {text}" for text in ("loading", "a log line")
    ]
