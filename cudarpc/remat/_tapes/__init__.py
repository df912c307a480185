"""Repeated steps, which run on plain tensors by a schedule that was made from the log of an earlier one."""
