"""Programs that were written against the last release keep working."""

import ast
import json

import pytest
from google.protobuf import descriptor_pb2

from tests import internals
from tests.docs.surface import public_names
from tests.release import RELEASES
from tests.release.interface import command_flags, option_defaults, service_fields

RELEASED = json.loads((RELEASES[-1] / "interface.json").read_text())


def parameters(spelling):
    """Those that go by position and by keyword, each with its default, and whether more are taken."""
    arguments = ast.parse(f"def f({spelling.partition('(')[2] or ')'}: ...").body[0].args
    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    default_of = {
        each.arg: default and ast.unparse(default)
        for each, default in zip(
            positional + arguments.kwonlyargs, defaults + arguments.kw_defaults, strict=True
        )
    }
    by_keyword = {each.arg for each in arguments.args + arguments.kwonlyargs}
    return [each.arg for each in positional], by_keyword, default_of, (arguments.vararg, arguments.kwarg)


def accepts_all_calls_of(now, then):
    order, keywords, defaults, rest = parameters(now)
    old_order, old_keywords, old_defaults, old_rest = parameters(then)
    return (
        order[: len(old_order)] == old_order
        and (len(order) == len(old_order) or not old_rest[0])
        and keywords >= old_keywords
        and all(default in (None, defaults[name]) for name, default in old_defaults.items())
        and all(default is not None for name, default in defaults.items() if name not in old_defaults)
        and all(new or not old for new, old in zip(rest, old_rest, strict=True))
    )


@pytest.mark.parametrize(
    ("now", "accepted"),
    [
        ("f(a, b=1, c=2, *, d=3)", True),
        ("f(a=0, b=1)", True),
        ("f(a, b=2)", False),
        ("f(a, *, b=1)", False),
        ("f(x, b=1)", False),
        ("f(a, /, b=1)", False),
        ("f(a, b=1, *, c)", False),
    ],
)
def test_the_comparison_of_signatures(now, accepted):
    assert accepts_all_calls_of(now, "f(a, b=1)") == accepted


def test_every_released_name_takes_every_call_that_it_took():
    current = {name.spelling.partition("(")[0]: name.spelling for name in public_names()}
    # What `local_cluster` gives could never be imported, so programs know only its members.
    released = [then.replace("LocalCluster.", "Cluster.") for then in RELEASED["names"]]
    broken = [
        then
        for then in released
        if not ((now := current.get(then.partition("(")[0])) and accepts_all_calls_of(now, then))
    ]
    assert broken == []


def test_every_released_option_keeps_its_default():
    changed = {"cuda_ipc": "True"}  # as CHANGELOG.md says
    assert option_defaults().items() >= (RELEASED["options"] | changed).items()


def test_every_released_flag_is_taken():
    assert set(RELEASED["flags"]) - set(command_flags(internals.module("_cli.flags").new_parser())) == set()


def test_the_released_service_keeps_its_methods_and_fields():
    file = descriptor_pb2.FileDescriptorProto()
    internals.module("_proto.functions_pb2").DESCRIPTOR.CopyToProto(file)
    assert set(RELEASED["service"]) - set(service_fields(file)) == set()
