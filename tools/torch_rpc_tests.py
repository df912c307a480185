"""Runs the RPC tests in torch's wheel on cudarpc, through `replace_torch_rpc`. Arguments choose by name.

It takes the tests that use only public names and need no GPU. An expected error must have torch's type, but
may have our wording. It fails unless the tests that fail are just those that docs/porting.md explains.
"""

import ast
import contextlib
import importlib
import inspect
import multiprocessing
import multiprocessing.connection
import os
import re
import signal
import sys
import tempfile
import time
import traceback
import types
import unittest
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cudarpc

PACKAGE = "torch.testing._internal.distributed.rpc"
SUITES = {
    "calls": ("rpc_test.RpcTest", "rpc_test.TensorPipeAgentRpcTest"),
    "autograd": (
        "dist_autograd_test.DistAutogradTest",
        "dist_autograd_test.TensorPipeAgentDistAutogradTest",
        "dist_optimizer_test.DistOptimizerTest",
    ),
}
PORTING = Path(__file__).resolve().parents[1] / "docs" / "porting.md"
SECONDS = 45


def uses_private_names(function: Any, case: type, seen: set[object]) -> bool:
    """Whether it, or a helper of the tests that it names, reaches into torch or asks for a GPU."""
    function = inspect.unwrap(function)
    if not isinstance(function, types.FunctionType) or function in seen:
        return False
    seen.add(function)
    source = inspect.getsource(function)
    for node in ast.walk(ast.parse(f"class Any:\n{source}" if source[0] == " " else source)):
        if isinstance(node, ast.Attribute) and not hasattr(case, node.attr):
            is_tests_own = any(node.attr in vars(each) for each in _classes_of(function))
            if re.match(r"_[^_]", node.attr) and not is_tests_own and ast.unparse(node.value) != "self":
                return True
        elif isinstance(node, ast.Attribute | ast.Name):
            name = node.attr if isinstance(node, ast.Attribute) else node.id
            found = getattr(case, name) if isinstance(node, ast.Attribute) else function.__globals__.get(name)
            module = getattr(found, "__module__", None) or ""
            if name == "skip_if_lt_x_gpu":
                return True
            if module.startswith((PACKAGE, "torch.testing._internal.dist_utils")):
                if name != "dist_init" and uses_private_names(found, case, seen):
                    return True
            elif isinstance(node, ast.Name) and found is not None and re.match(r"_[^_]", name):
                return True
    return False


def _classes_of(function: types.FunctionType) -> list[type]:
    members = function.__globals__.values()
    return [each for each in members if isinstance(each, type) and each.__module__ == function.__module__]


def cases(suite: str) -> Iterator[tuple[type, str]]:
    from torch.testing._internal.common_utils import TestCase

    fixture = importlib.import_module(f"{PACKAGE}.tensorpipe_rpc_agent_test_fixture")

    class AnyWording(TestCase):
        def assertRaisesRegex(self, kind: Any, _pattern: object, *args: Any, **kwargs: Any) -> Any:
            return unittest.TestCase.assertRaises(self, kind, *args, **kwargs)

    for path in SUITES[suite]:
        module, name = path.split(".")
        tests = getattr(importlib.import_module(f"{PACKAGE}.{module}"), name)
        case = type(name, (tests, fixture.TensorPipeRpcAgentTestFixture, AnyWording), {})
        for test in sorted(each for each in dir(tests) if each.startswith("test_")):
            if not uses_private_names(getattr(case, test), case, set()):
                yield case, test


def run_rank(case: type, test: str, rank: int, store: str, report: Any) -> None:
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        os.dup2(nowhere.fileno(), 2)
    instance = case(test)
    instance.rank, instance.file_name = rank, store
    try:
        getattr(instance, test)()
        report.send(None)
    except BaseException as error:
        lines = [
            each.line for each in traceback.extract_tb(error.__traceback__) if "_test.py" in each.filename
        ]
        report.send(f"{type(error).__name__}: {' '.join(str(error).split())[:200]} (at: {lines[-1:]})")
    signal.pause()  # until it is killed, since the others may still need it


def run(case: type, test: str) -> str | None:
    """Why it failed, if it did. Each rank is a fork of this process, which has imported everything."""
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as cleanup:
        pending = []
        for rank in range(case(test).world_size):
            ours, theirs = context.Pipe()
            process = context.Process(target=run_rank, args=(case, test, rank, f"{folder}/store", theirs))
            process.start()
            theirs.close()
            cleanup.callback(process.join)
            cleanup.callback(process.kill)
            pending.append(ours)
        deadline = time.monotonic() + SECONDS
        while pending:
            ready: list[Any] = multiprocessing.connection.wait(pending, deadline - time.monotonic())
            if not ready:
                return f"It took over {SECONDS} s"
            try:
                if failure := ready[0].recv():
                    return str(failure)
            except EOFError:
                return "A rank died"
            pending.remove(ready[0])
    return None


def main(chosen: list[str]) -> int:
    warnings.simplefilter("ignore")
    os.environ |= {
        "CUDARPC_TOKEN": os.urandom(16).hex(),
        "OMP_NUM_THREADS": "1",
        "PYTORCH_PRINT_REPRO_ON_FAILURE": "0",
    }
    cudarpc.replace_torch_rpc()
    importlib.import_module("torch._dynamo")  # or each rank that makes an optimizer would
    explained = set(re.findall(r"`(test_\w+)`(?=.*\|)", PORTING.read_text()))  # those in its table
    surprises = 0
    for suite in SUITES:
        outcomes = []
        for case, test in cases(suite):
            if chosen and not any(re.search(each, test) for each in chosen):
                continue
            failure = run(case, test)
            outcomes.append(failure is None)
            surprising = (failure is not None) != (test in explained)
            surprises += surprising
            if failure or surprising:
                print(f"{'UNEXPECTED ' * surprising}{test}: {failure or 'It passes'}", flush=True)
        print(f"{suite}: {sum(outcomes)} of {len(outcomes)} pass", flush=True)
    return bool(surprises)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
