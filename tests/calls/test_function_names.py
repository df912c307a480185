"""A function that travels by name is still looked up for every call, at both ends."""

import sys
import types

import cloudpickle
import pytest

import cudarpc
from cudarpc import rpc_sync


def define(source):
    module = sys.modules.setdefault("made_up", types.ModuleType("made_up"))
    exec(source, vars(module))
    return module


def define_there(source):
    rpc_sync("a", lambda: define(source) and None)


def forget():
    sys.modules.pop("made_up", None)


@pytest.fixture
def module():
    define_there("def where(): return 'there'")
    module = define("def where(): return 'here'")
    assert rpc_sync("a", module.where) == "there"
    yield module
    forget()
    rpc_sync("a", forget)


def test_the_callee_may_redefine_it(module):
    define_there("def where(): return 'anew'")
    assert rpc_sync("a", module.where) == "anew"


def test_the_callee_may_lose_it(module):
    define_there("del where")
    with pytest.raises(cudarpc.SerializationError, match="where"):
        rpc_sync("a", module.where)


def test_one_that_has_lost_its_name_goes_by_value(module):
    old = module.where
    define("def where(): return 'anew'")
    assert rpc_sync("a", old) == "here"


def test_a_module_may_be_registered_to_go_by_value(module):
    cloudpickle.register_pickle_by_value(module)
    try:
        assert rpc_sync("a", module.where) == "here"
    finally:
        cloudpickle.unregister_pickle_by_value(module)
    assert rpc_sync("a", module.where) == "there"


def test_a_bound_builtin_is_not_taken_for_a_function():
    assert rpc_sync("a", [3, 3, 4].count, (3,)) == 2
    assert rpc_sync("a", dict.fromkeys, ("a",), None) == {"a": None}
