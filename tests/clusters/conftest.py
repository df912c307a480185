import subprocess

import pytest

from tests.clusters.hosts import bind_over
from tools.chaos.network import Network, in_sandbox

collect_ignore_glob = [] if in_sandbox() else ["test_*.py"]


@pytest.fixture(scope="session")
def network():
    """node0 and node1 are hosts, and node2 is behind NAT. This process is on their bridge, as "login"."""
    if not in_sandbox():  # a file that is named on the command line is collected all the same
        pytest.exit("Run these tests with `python -m tests.clusters`, which makes their namespaces")
    network = Network()
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    hosts = "127.0.0.1 localhost\n10.77.0.1 login\n10.77.0.10 node0\n10.77.0.11 node1\n"
    bind_over("/etc/hosts", network.scratch / "hosts", hosts)
    bind_over(
        "/etc/nsswitch.conf", network.scratch / "nsswitch", "passwd: files\ngroup: files\nhosts: files\n"
    )
    return network
