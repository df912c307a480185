"""Launchers against the real thing: sshd, Slurm and a Kubernetes API server, on hosts that are namespaces.

`python -m tests.clusters PYTEST_ARGUMENTS` runs them, as root. `make test` leaves them out.
"""
