"""A call runs the code that its caller has loaded, or raises and names `ship`."""

import traceback

import pytest

import cudarpc

APP = """
    import helper

    def version():
        return 1111

    def helped():
        return helper.value()

    def late():
        import lazy
        return lazy.VALUE

    def fail():
        raise ValueError("the old line")

    class Counter:
        def value(self):
            return 1111

    def apply(function):
        return function()

    def items():
        yield helper.value()
"""


@pytest.fixture
def files(project):
    project.write("app.py", APP)
    project.write("helper.py", "SCALE = 10 * 10\ndef value():\n    return 1111\n")
    project.write("lazy.py", "VALUE = 1111\n")
    project.write("other.py", "def value():\n    return 1111\ndef apply(function):\n    return function()\n")
    return project


@pytest.fixture
def main(files):
    main = files.join("main", 0)
    files.join("w", 1)
    assert (
        main.do("import app, helper, other\nrpc_sync('w', app.helped) + rpc_sync('w', other.value)") == 2222
    )
    return main


def stale(module):
    return pytest.raises(cudarpc.RpcError, match=rf"module '{module}'.*cudarpc\.ship\({module}\)")


def test_a_reloaded_function_is_refused_until_it_is_shipped(files, main):
    files.edit("app.py", "1111", "2222")
    assert main.do("rpc_sync('w', app.version)") == 1111  # both still have the old code
    assert main.do("importlib.reload(app).version()") == 2222
    with stale("app"):
        main.do("rpc_sync('w', app.version)")
    assert main.do("ship(app)\nrpc_sync('w', app.version)") == 2222


def test_every_way_to_reach_a_reloaded_helper_is_refused_and_other_calls_go_on(files, main):
    main.do("counter = cudarpc.actor('w', app.Counter)\ncounter.rpc_sync().value()")
    files.edit("helper.py", "1111", "2222")
    main.do("importlib.reload(helper) and None")
    for call in (
        "rpc_sync('w', app.helped)",
        "rpc_sync('w', lambda: helper.value())",
        "rpc_sync('w', lambda: __import__('helper').value())",
        "def imports():\n    from helper import value\n    return value()\nrpc_sync('w', imports)",
        "rpc_sync('w', other.apply, (helper.value,))",
        "cudarpc.remote('w', app.helped).to_here()",
        "list(cudarpc.rpc_stream('w', app.items))",
        "counter.rpc_sync().value()",
    ):
        with stale("helper"):
            main.do(call)
    assert main.do("rpc_sync('w', other.value), rpc_sync('w', abs, (-1,))") == (1111, 1)


def test_a_reloaded_helper_is_found_in_a_reference_and_deep_in_a_large_argument(files, main):
    main.do("held = cudarpc.remote('w', app.Counter)\nheld.rpc_sync().value()")
    files.edit("helper.py", "1111", "2222")
    main.do("importlib.reload(helper) and None")
    for call in (
        "rpc_sync('w', lambda it: it.to_here()(), (cudarpc.put(helper.value),))",
        "rpc_sync('w', lambda it: it.local_value().value(), (held,))",
        "rpc_sync('w', lambda it: it[0][0][0](), ([[[helper.value]]] + [[n] for n in range(60_000)],))",
    ):
        with stale("helper"):
            main.do(call)
    assert main.do("rpc_sync('w', lambda it: it.to_here(), (cudarpc.remote('w', other.value),))") == 1111
    assert main.do("cudarpc.Executor(['w']).submit(other.apply, cudarpc.put(other.value)).result()") == 1111


@pytest.mark.parametrize("is_shipped", [False, True])
def test_a_module_that_only_a_handler_has_imported_is_compared_after_a_reload(files, main, is_shipped):
    if is_shipped:
        main.do(f"ship({str(files.folder)!r})")
    assert main.do("rpc_sync('w', app.late)") == 1111
    files.edit("lazy.py", "1111", "2222")
    files.write("new.py", "")
    assert main.do("import new\nrpc_sync('w', app.late)") == 1111  # an edit does not disturb a running job
    with stale("lazy"):
        main.do("rpc_sync('w', importlib.reload(app).late)")
    assert main.do("rpc_sync('w', other.value)") == 1111
    assert main.do(f"ship({str(files.folder)!r})\nrpc_sync('w', app.late)") == 2222
    assert main.do("'lazy' in __import__('sys').modules") is False


def test_a_function_that_is_new_since_the_reload_names_ship(files, main):
    files.edit("app.py", "def version", "def renamed")
    with stale("app"):
        main.do("rpc_sync('w', importlib.reload(app).renamed)")


def test_a_worker_does_not_import_a_newer_file_within_a_handler(files, main):
    main.do("import lazy")
    files.edit("lazy.py", "1111", "2222")
    with stale("lazy"):
        main.do("rpc_sync('w', app.late)")
    files.edit("lazy.py", "2222", "1111")
    assert main.do("rpc_sync('w', app.late)") == 1111


@pytest.mark.parametrize(
    ("module", "old", "new", "bytecode"),
    [("app", "1111", "2222", False), ("lazy", "1111", "2222", False), ("helper", "10 * 10", "10 * 20", True)],
)
def test_an_edit_between_the_import_and_init_rpc_is_found(files, module, old, new, bytecode):
    main = files.process()
    main.do(f"import sys; sys.dont_write_bytecode = {not bytecode}\nimport app, lazy")
    files.edit(f"{module}.py", old, new)
    files.join("main", 0, main)
    files.join("w", 1)
    with stale(module):
        main.do("rpc_sync('w', app.late)")


def test_a_caller_that_has_loaded_outdated_bytecode_is_refused(files):
    files.process().do("import app")
    files.edit("app.py", "1111", "2222")
    main = files.process()
    assert main.do("import app\napp.version()") == 1111
    files.join("main", 0, main)
    files.join("w", 1)
    with stale("app"):
        main.do("rpc_sync('w', app.version)")


def test_autoreload_is_noticed(files):
    main = files.process()
    main.do("from IPython import InteractiveShell\nshell = InteractiveShell.instance(user_ns=globals())")
    files.join("main", 0, main)
    files.join("w", 1)

    def cell(source):
        return main.do(f"ran = shell.run_cell({source!r})\nran.error_in_exec or ran.result")

    cell("%load_ext autoreload\n%autoreload 2\nimport app")
    assert cell("rpc_sync('w', app.helped)") == 1111
    files.write("helper.py", "SCALE = 10 * 10\ndef value():\n    return 22222\n")
    assert cell("app.helped()") == 22222
    assert "cudarpc.ship(helper)" in str(cell("rpc_sync('w', app.helped)"))
    assert cell("ship(app.helper); rpc_sync('w', app.helped)") == 22222


def test_a_variable_that_one_side_sets_is_no_edit(files, main):
    assert main.do("helper.SCALE = 5\nhelper.value = lambda: 0\nrpc_sync('w', app.helped)") == 1111


def test_a_traceback_shows_the_lines_that_ran(files, main):
    def shown():
        try:
            cudarpc.rpc_sync("w", __import__("app").fail)
        except ValueError:
            return traceback.format_exc()

    assert f'File "{files.folder}/app.py", line' in main.run(shown)
    files.edit("app.py", 'raise ValueError("the old line")', 'raise KeyError("the new line")')
    text = main.run(shown)
    assert 'raise ValueError("the old line")' in text
    assert "the new line" not in text


def test_a_missing_module_names_ship(files):
    main = files.join("main", 0)
    files.join("w", 1, files.process("far", has_files=False))
    with pytest.raises(cudarpc.SerializationError, match=r"No module named 'app'.*cudarpc\.ship"):
        main.do("import app\nrpc_sync('w', app.version)")
    with pytest.raises(ModuleNotFoundError, match=r"cudarpc\.ship"):
        main.do("ship(app, app.helper)\nrpc_sync('w', app.late)")
