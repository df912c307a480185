"""Where `cudarpc.cluster` starts its workers. Each host needs only Python and cudarpc."""

from cudarpc.launchers._launcher import Command
from cudarpc.launchers._slurm import Slurm
from cudarpc.launchers._ssh import SSH

__all__ = ["SSH", "Command", "Slurm"]
