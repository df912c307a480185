"""Limits that a worker enforces and that the command must know before it has imported anything."""

LONGEST_STATUS_TIMEOUT = 60.0
