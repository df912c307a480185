"""Reads `init_method` and torchrun's environment."""

import dataclasses
import os
import re
from urllib.parse import parse_qsl, unquote, urlsplit

_FILE_URL = re.compile(r"(?is)file://(?:localhost)?(?P<path>/.*?)(?:\?(?P<query>\w+=[^/?]*))?")


@dataclasses.dataclass(frozen=True)
class RendezvousSettings:
    """Where the group meets, and as whom this worker comes."""

    url: str
    rank: int
    """-1 if it is yet to take a free one."""
    world_size: int | None
    host: str = ""
    port: int = 0
    path: str = ""
    hosts_store: bool = False
    bind_host: str | None = None
    """The worker's option, which a store that it hosts follows too."""

    @classmethod
    def parse(cls, url: str, rank: int, world_size: int | None) -> "RendezvousSettings":
        scheme = url.partition(":")[0].lower()
        path, query = split_file_url(url) if scheme == "file" else ("", urlsplit(url).query)
        given = dict(parse_qsl(query))
        if scheme == "env":
            names = {"rank": "RANK", "world_size": "WORLD_SIZE"}
            given = {key: os.environ[name] for key, name in names.items() if os.environ.get(name)} | given
        if rank == -1 and "rank" in given:
            rank = _whole_number(given["rank"], "RANK")
        if world_size in (None, -1):
            world_size = _whole_number(given["world_size"], "WORLD_SIZE") if "world_size" in given else None
        if world_size is not None and not 0 < world_size <= 1 << 16:
            raise ValueError(f"world_size must be from 1 to 65536, or None, not {world_size}")
        if rank == -1 and (world_size or scheme not in ("env", "tcp", "file")):
            raise ValueError("init_rpc needs a rank: pass rank=, or with env:// set RANK")
        if not -1 <= rank < (world_size or 1 << 16):
            raise ValueError(f"rank must be from 0 to {(world_size or 1 << 16) - 1}, not {rank}")
        if scheme == "file":
            if not os.path.isdir(os.path.dirname(path)) or os.path.isdir(path):
                raise ValueError(
                    f"init_method must be file:///PATH, a file in a directory that exists: {url!r}"
                )
            return cls(url, rank, world_size, path=path)
        if scheme == "env":
            host, port = _variable("MASTER_ADDR"), _whole_number(_variable("MASTER_PORT"), "MASTER_PORT")
        elif scheme == "tcp":
            host, port = _host_and_port(url)
        else:
            return cls(url, rank, world_size)
        if not host or not 0 < port < 1 << 16:
            raise ValueError(f"{url} needs a host and a port from 1 to 65535, not {host!r} and {port}")
        launcher_hosts_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and str(
            port
        ) == os.environ.get("MASTER_PORT")
        return cls(
            url, rank, world_size, host.strip("[]"), port, hosts_store=rank == 0 and not launcher_hosts_store
        )

    def __str__(self) -> str:
        return f"{self.host} port {self.port}" if self.host else self.url


def split_file_url(url: str) -> tuple[str, str]:
    """The path and the query of a `file://` address. The path is empty unless the address has a whole one.

    Most programs paste a path into the address as it is, so `#`, `?` and `%` are part of the path. The
    exceptions are a last `?name=value`, and the escapes of `Path.as_uri` in a directory's name.
    """
    if not (match := _FILE_URL.fullmatch(url)):
        return "", ""
    path = match["path"]
    return path if os.path.isdir(os.path.dirname(path)) else unquote(path), match["query"] or ""


def _host_and_port(url: str) -> tuple[str, int]:
    parts = urlsplit(url)
    try:
        return (parts.hostname or "").replace("%25", "%"), parts.port or 0  # as a URL spells an IPv6 zone
    except ValueError:
        raise ValueError(f"init_method must be tcp://HOST:PORT, with a port up to 65535: {url!r}") from None


def _variable(name: str) -> str:
    if value := os.environ.get(name, "").strip():
        return value
    raise ValueError(f"init_method='env://' needs the environment variable {name}, which torchrun would set")


def _whole_number(text: str, name: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise ValueError(f"{name} must be a whole number, not {text!r}") from None
