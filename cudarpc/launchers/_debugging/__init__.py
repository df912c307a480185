"""`breakpoint()` in a handler: pdb runs on the worker, and asks the driver for each command by a call.

| module | job |
|---|---|
| `session` | The worker's pdb |
| `driver` | Gives the driver's console to one handler at a time, and holds back timeouts meanwhile |
"""
