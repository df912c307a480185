"""Tells whether a module was loaded from a given source, by what it holds. Python keeps no record of that."""

import ast
import collections
import contextlib
import functools
import importlib.util
import marshal
import os
import sys
import time
import types
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cudarpc._wire.main_module import describe_constant, functions_of

_PYC_HEADER_BYTES = 16
_COARSEST_FILE_CLOCK_NS = 2 * 10**9


def parse(source: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # the import has given them
        return ast.parse(source)


def compile_source(source: str, path: str) -> types.CodeType:
    with warnings.catch_warnings(action="ignore"):
        return compile(source, path, "exec", dont_inherit=True)


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield constant
            yield from nested_code(constant)


def may_differ(path: str) -> bool:
    """Whether the file was written since this process began, or since its bytecode was cached."""
    return os.stat(path).st_ctime_ns > _process_start_ns() - _COARSEST_FILE_CLOCK_NS or outdates_cache(path)


def outdates_cache(path: str) -> bool:
    """Python compares only whole seconds and sizes, so it may use bytecode that is older than its source."""
    try:
        return os.stat(path).st_ctime_ns >= os.stat(importlib.util.cache_from_source(path)).st_mtime_ns
    except OSError:
        return False


def agrees(namespace: dict[str, Any], source: str, path: str) -> bool:
    """Whether nothing in the module or in its cached bytecode speaks against `source`."""
    try:
        code = compile_source(source, path)
    except (SyntaxError, ValueError):
        return False
    return (
        functions_agree(namespace, code) and constants_agree(namespace, source) and _cache_agrees(code, path)
    )


def functions_agree(namespace: dict[str, Any], code: types.CodeType) -> bool:
    written = collections.defaultdict(list)
    for each in nested_code(code):
        written[each.co_qualname].append(describe_constant(each))
    return all(
        describe_constant(each) in written[each.co_qualname]
        for each in live_code(namespace)
        if each.co_qualname in written
    )


def live_code(namespace: dict[str, Any]) -> Iterator[types.CodeType]:
    """That of the functions and methods which the module has defined."""
    for value in list(namespace.values()):
        for function in functions_of(value):
            if function.__globals__ is namespace:
                yield function.__code__


def constants_agree(namespace: dict[str, Any], source: str) -> bool:
    """Of the literals that are assigned at the top, to a name that nothing else in the source assigns."""
    tree = parse(source)
    assigned = collections.Counter(
        node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    )
    for node in tree.body:
        match node:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                if assigned[name] == 1 and name in namespace and _differs(namespace[name], value):
                    return False
    return True


def _differs(value: object, node: ast.expr) -> bool:
    try:
        literal = ast.literal_eval(node)
        hash(literal)  # a list or the like is state
    except (ValueError, TypeError):
        return False
    return type(value) is not type(literal) or repr(value) != repr(literal)


def _cache_agrees(code: types.CodeType, path: str) -> bool:
    """An import leaves in the cache what it has run, if it may write there."""
    cache = Path(importlib.util.cache_from_source(path))
    if sys.dont_write_bytecode or not os.access(cache.parent, os.W_OK):
        return True
    with contextlib.suppress(OSError, EOFError, ValueError):
        cached = marshal.loads(cache.read_bytes()[_PYC_HEADER_BYTES:])
        return describe_constant(cached) == describe_constant(code)
    return True


@functools.cache
def _process_start_ns() -> int:
    ticks_after_boot = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
    boot = time.time_ns() - time.clock_gettime_ns(time.CLOCK_BOOTTIME)
    return boot + ticks_after_boot * 10**9 // os.sysconf("SC_CLK_TCK")
