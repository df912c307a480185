"""A real API server and Job controller make the example's pods. With no kubelet, this runs their commands."""

import base64
import http.client
import json
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.clusters.hosts import ROOT
from tests.puppets import eventually

PLACES = {"workers-0": ("node0", "10.77.0.10"), "workers-1": ("node1", "10.77.0.11"), None: ("node2", None)}


@pytest.fixture
def started():
    processes = []

    def start(*command, **options):
        processes.append(subprocess.Popen(command, **options))
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()


@pytest.fixture
def kubectl(network, started, tmp_path):
    key, config, token = tmp_path / "key", tmp_path / "config", secrets.token_hex()
    subprocess.run(["openssl", "genrsa", "-out", key], check=True)
    (tmp_path / "users").write_text(f"{token},admin,1,system:masters\n")
    server = {"server": "https://127.0.0.1:6443", "certificate-authority": f"{tmp_path}/apiserver.crt"}
    entries = {"cluster": server, "user": {"token": token}, "context": {"cluster": "it", "user": "it"}}
    lists = {f"{kind}s": [{"name": "it", kind: entry}] for kind, entry in entries.items()}
    config.write_text(json.dumps({"apiVersion": "v1", "kind": "Config", "current-context": "it", **lists}))

    def kubectl(*arguments, check=True, **options):
        command = ["kubectl", f"--kubeconfig={config}", f"--cache-dir={tmp_path}/cache", *arguments]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=check, **options).stdout

    started("etcd", f"--data-dir={tmp_path}/etcd", stderr=subprocess.DEVNULL)
    started(
        "kube-apiserver",
        "--etcd-servers=http://127.0.0.1:2379",
        "--bind-address=127.0.0.1",
        "--advertise-address=10.77.0.1",
        f"--cert-dir={tmp_path}",
        f"--token-auth-file={tmp_path}/users",
        "--service-account-issuer=test",
        f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
        stderr=subprocess.DEVNULL,
    )
    eventually(lambda: accepts("127.0.0.1", 6443))
    eventually(lambda: kubectl("get", "--raw=/readyz", check=False, stderr=subprocess.DEVNULL) == "ok")
    controllers = ("--controllers=job,serviceaccount", "--leader-elect=false", "--secure-port=0")
    started("kube-controller-manager", f"--kubeconfig={config}", *controllers, stderr=subprocess.DEVNULL)
    eventually(lambda: kubectl("get", "serviceaccounts", "--output=name"))
    return kubectl


def accepts(address, port):
    with socket.socket() as sock:
        return sock.connect_ex((address, port)) == 0


def passes(probe, address):
    if "tcpSocket" in probe:
        return accepts(address, probe["tcpSocket"]["port"])
    connection = http.client.HTTPConnection(
        address, probe["httpGet"]["port"], timeout=probe["timeoutSeconds"]
    )
    try:
        connection.request("GET", probe["httpGet"]["path"])
        return connection.getresponse().status == 200
    except OSError:
        return False
    finally:
        connection.close()


def variables_of(pod, address, kubectl):
    def value(source):
        if secret := source.get("secretKeyRef"):
            stored = json.loads(kubectl("get", "secret", secret["name"], "--output=json"))
            return base64.b64decode(stored["data"][secret["key"]]).decode()
        if source["fieldRef"]["fieldPath"] == "status.podIP":
            return address
        kind, key = re.fullmatch(r"metadata\.(\w+)\['(.+)'\]", source["fieldRef"]["fieldPath"]).groups()
        return pod["metadata"][kind][key]

    return {each["name"]: value(each["valueFrom"]) for each in pod["spec"]["containers"][0].get("env", [])}


def test_the_example(network, kubectl, started):
    token = secrets.token_hex(32)
    kubectl("create", "secret", "generic", "cudarpc", "--from-file=token=/dev/stdin", input=f"{token}\n")
    kubectl("apply", "--validate=strict", "--warnings-as-errors", "-f", ROOT / "examples/kubernetes.yaml")
    eventually(lambda: len(kubectl("get", "pods", "--output=name").split()) == 3)
    listing = kubectl("get", "pods", "--output=json")
    assert token not in listing
    pods = {pod["spec"].get("hostname"): pod for pod in json.loads(listing)["items"]}

    service = json.loads(kubectl("get", "service", "workers", "--output=json"))["spec"]
    selected = [
        name for name, pod in pods.items() if service["selector"].items() <= pod["metadata"]["labels"].items()
    ]
    records = "".join(f"{PLACES[name][1]} {name}.{pods[name]['spec']['subdomain']}\n" for name in selected)
    for node, _ in PLACES.values():
        with (network.scratch / node).open("a") as hosts:
            hosts.write(records)

    def run(name):
        node, address = PLACES[name]
        variables = variables_of(pods[name], address, kubectl)
        container = pods[name]["spec"]["containers"][0]
        command = [
            re.sub(r"\$\((\w+)\)", lambda found: variables[found[1]], each) for each in container["command"]
        ]
        path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
        process = started(
            *network.command_on(node, command), env=path | variables, stdout=subprocess.PIPE, text=True
        )
        return process, container, address

    workers = [run(name) for name in selected]
    for _, container, address in workers:
        eventually(lambda container=container, address=address: passes(container["startupProbe"], address))
        assert passes(container["livenessProbe"], address)
    process, container, address = workers[1]
    process.send_signal(signal.SIGSTOP)
    assert not passes(container["livenessProbe"], address)
    process.send_signal(signal.SIGCONT)

    driver = run(None)[0]
    assert driver.communicate()[0] == "worker0 tensor([2., 2.])\nworker1 tensor([2., 2.])\n"
    assert [each.wait() for each in (driver, workers[0][0], workers[1][0])] == [0, 0, 0]
