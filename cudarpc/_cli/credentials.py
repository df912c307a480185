"""The token and certificates that the command line gives."""

import argparse
import functools
import os
from pathlib import Path

from cudarpc._base.auth import GroupKey, group_token, read_token_file, usual_token_file
from cudarpc._base.errors import AuthError, RpcError
from cudarpc._base.options import TlsOptions
from cudarpc._cli.errors import UsageError
from cudarpc._cli.findings import Fault
from cudarpc.agent import Tls

TOKEN_ADVICE = "Give the workers' token by --token-file, CUDARPC_TOKEN or ~/.config/cudarpc/token"


def tls_options(arguments: argparse.Namespace) -> TlsOptions | None:
    files = (arguments.tls_cert, arguments.tls_key, arguments.tls_ca)
    if all(each is None for each in files):
        return None
    if None in files:
        raise ValueError("TLS needs all of --tls-cert, --tls-key and --tls-ca")
    return TlsOptions(*files)


class Credentials:
    """With which `status` and `doctor` ask a worker."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        try:
            options = tls_options(arguments)
            self.tls = Tls(options) if options else None
        except ValueError as error:
            raise UsageError(str(error)) from None
        self.trusted_network: bool = arguments.trusted_network
        self.token_file: Path | None = None
        """Where the token is, unless it is in CUDARPC_TOKEN."""
        self.given = arguments.token_file is not None
        if self.given:
            self.token_file = Path(arguments.token_file).expanduser()
        elif not os.environ.get("CUDARPC_TOKEN", "").strip():
            self.token_file = usual_token_file()

    @functools.cached_property
    def token_tls(self) -> Tls:
        key = self.key
        try:
            return Tls.from_token(key)
        except RpcError as error:
            cause, _, advice = str(error).partition(". ")
            raise Fault("tls", "no-cryptography", cause, advice) from None

    @functools.cached_property
    def key(self) -> GroupKey:
        """Unlike a worker, this makes no token file: a new token could only be the wrong one."""
        if self.token_file is None:
            return GroupKey(group_token(None))
        if not os.path.exists(self.token_file):
            raise Fault("token", "no-token", f"There is no token file {self.token_file}", TOKEN_ADVICE)
        try:
            return GroupKey(read_token_file(self.token_file))
        except AuthError as error:
            cause, _, advice = str(error).partition(". ")
            raise Fault("token", "bad-token-file", cause, advice or TOKEN_ADVICE) from None
