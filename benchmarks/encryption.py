"""Compares calls over TLS, which is what crosses between hosts by default, with the same in the clear."""

import tempfile
from pathlib import Path

import rpc
import trustme
from contest import Contest, Ratio
from report import Figure, duration, main

import cudarpc

TARGETS = {
    "empty call": 1.3,
    "1,000 pipelined calls": 1.3,
    "echo of 1 KiB": 1.3,
    "echo of 1 MiB": 2.2,
    "echo of 64 MiB": 2.2,
    "echo of 300 tensors of 16 KiB": None,
}


def certificates(folder: Path) -> cudarpc.TlsOptions:
    """On one host only the option `tls` encrypts. Its lane is the same as the token's."""
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "worker.pem")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    return cudarpc.TlsOptions(folder / "worker.pem", folder / "worker.pem", folder / "ca.pem")


def figures(quick: bool = False) -> list[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        options = {"tls": {"tls": certificates(Path(folder))}}
        contest = Contest({"tls": "tcp", "clear": "tcp"}, 2, options)
    found = []
    with contest:
        for name, target in TARGETS.items():
            ratio = Ratio.of(contest.time(2 if quick else 9, rpc.time_row, name), "clear", ["tls"])
            measured = f"{duration(ratio.theirs)}; {duration(ratio.ours)} (in the clear)"
            group = "Calls over TLS, times as long as over plain TCP"
            found.append(
                Figure(group, name, ratio.median, target, False, measured=measured, spread=ratio.spread)
            )
    return found


if __name__ == "__main__":
    main(figures, __doc__)
