"""Knows the source from which each of the user's modules was loaded, which its file may no longer hold.

| module | job |
|---|---|
| `loaded` | Records each module's source as it is imported |
| `evidence` | Tells whether a module that was imported before that came from a given source |
| `reach` | Finds the modules whose code a call may run |
| `lines` | Makes a traceback from another worker show that worker's lines |
"""
