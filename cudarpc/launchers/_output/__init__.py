"""Brings what workers write to their standard output and error to the driver.

It goes by pipes and by the launcher's own connection, not by calls, so it includes the output of C code, of a
worker that holds its GIL, and of one that has crashed. The driver asks each host for one batch at a time.

| module | job |
|---|---|
| `capture` | The supervisor's side: reads the pipes at once, and keeps a bounded backlog |
| `lines`, `folding` | Turn a stream into lines, and print a line that many workers repeat once |
| `printer` | The driver's thread that prints |
"""
