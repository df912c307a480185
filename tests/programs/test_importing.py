"""What importing cudarpc does to a process, and what it leans on in torch."""

import ast
import json
import re
import sys

import pytest
import torch

from tests import internals
from tests.programs.conftest import ROOT


def test_importing_loads_nothing_and_calls_load_only_their_own(python):
    script = """
        import json, os, sys

        environment, modules = dict(os.environ), set(sys.modules)
        import cudarpc
        print(json.dumps([sorted(set(sys.modules) - modules), os.environ == environment]))

        import torch
        from torch.optim import optimizer

        def torch_tables():
            return list(optimizer._foreach_supported_types), torch.autograd._engine_run_backward

        before = torch_tables()
        cudarpc.init_rpc("me", None, 0, 1, cudarpc.RpcOptions(init_method=sys.argv[1]))
        assert cudarpc.rpc_sync("me", torch.add, (torch.ones(1), 1)).item() == 2
        assert cudarpc.remote("me", int).to_here() == 0
        cudarpc.shutdown()
        print(json.dumps([sorted(sys.modules), torch_tables() == before]))
    """
    lines = python.run(python.write("main.py", script), f"file://{python.directory}/store")
    (imported, same_environment), (loaded, same_tables) = map(json.loads, lines)
    assert [name for name in imported if name.partition(".")[0] not in sys.stdlib_module_names] == ["cudarpc"]
    assert same_environment
    assert same_tables
    heavy = r"cudarpc\.(remat|sharding|testing|nn|optim|collectives|huggingface|weights)\b|torch\._dynamo"
    assert [name for name in loaded if re.match(heavy, name)] == []


def test_the_commands_help_does_not_import_torch(python):
    assert "usage: " in python.run("-X", "importtime", "-m", "cudarpc", "--help")[0]
    assert "cudarpc._cli" in python.stderr
    assert not re.search(r"\| +(torch|grpc|numpy)$", python.stderr, re.MULTILINE)


def dotted_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute):
            yield ast.unparse(node)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


def test_torchs_private_names_are_all_in_one_module():
    # An operator is public whatever its name, since the dispatcher hands it to every tensor subclass.
    private = re.compile(r"torch(?!\.ops\b)(\.\w+)*\._(?!_)\w+")
    sources = set((ROOT / "cudarpc").rglob("*.py")) - {ROOT / "cudarpc" / "_base" / "_torch.py"}
    found = {(path.name, name) for path in sources for name in dotted_names(path) if private.match(name)}
    assert sorted(found) == []


def test_a_private_name_that_torch_lacks_fails_only_its_feature(stage):
    def without_the_backward_entry():
        import cudarpc

        entry = vars(torch.autograd).pop("_engine_run_backward")
        assert cudarpc.rpc_sync("x", torch.add, (torch.ones(1), 1)).item() == 2
        with pytest.raises(cudarpc.RpcError, match=r"Backward across workers cannot be used with torch"):
            cudarpc.rpc_sync("x", torch.add, (torch.ones(1, requires_grad=True), 1))
        vars(torch.autograd)["_engine_run_backward"] = entry

    stage.joined("x", 0, 1).run(without_the_backward_entry)
    missing = internals.module("_base._torch")._name("torch._C.no_such_name", "Juggling")
    with pytest.raises(RuntimeError, match=r"Juggling cannot be used .* has no torch._C.no_such_name"):
        missing()


def test_tests_import_private_names_through_one_helper():
    private = re.compile(r"cudarpc(\.\w+)*\.(_(?!proto\b|_)|agent\b)")
    tests = set((ROOT / "tests").rglob("*.py")) - {ROOT / "tests" / "internals.py"}
    outside_logic = [path for path in tests if path.parent.name != "logic"]
    found = {
        (path.name, name) for path in outside_logic for name in dotted_names(path) if private.match(name)
    }
    assert sorted(found) == []
