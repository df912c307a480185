"""Imports the modules that messages name, which several handlers may need for the first time at once.

Python locks a module before its package, and a package before the modules that it imports. So two threads
that begin at different modules of one package can wait for each other, and Python then gives one of them a
half-made module. Here every import begins at the top, which takes the locks in one order.
"""

import importlib
import sys
import types


def import_module(name: str) -> types.ModuleType:
    """Import a module after its packages, or wait for another thread that is importing it."""
    if name not in sys.modules and (package := name.rpartition(".")[0]):
        import_module(package)
    return importlib.import_module(name)
