"""`ship`, to workers that do not have the files."""

import os
import subprocess
import traceback

import pytest

import cudarpc

PACKAGE = {
    "__init__": "from pkg.model import predict\n",
    "base": "SCALE = 1111\nclass Base:\n    def value(self):\n        return 1111\n",
    "model": """
        from .base import SCALE, Base
        DOUBLE = 2 * SCALE
        class Model(Base):
            pass
        def predict():
            return DOUBLE, Model().value()
        def fail():
            raise ValueError("one")
    """,
    "state": """
        import importlib, os, pathlib
        calls = []
        def count():
            calls.append(1)
            return len(calls)
        def late(name):
            return importlib.import_module(f"pkg.{name}").VALUE
        def files():
            root = pathlib.Path(__file__).parent
            found = [path for path in root.rglob("*") if path.is_file() and path.suffix != ".pyc"]
            return sorted(str(path.relative_to(root)) for path in found)
        def read(name):
            return pathlib.Path(__file__).with_name(name).read_bytes()
    """,
    "extra": "VALUE = 'extra'\n",
}


@pytest.fixture
def main(project):
    for name, text in PACKAGE.items():
        project.write(f"pkg/{name}.py", text)
    main = project.join("main", 0)
    main.worker = project.join("w", 1, project.process("far", has_files=False))
    main.do("import pkg, pkg.state")
    return main


def sent(main):
    return main.do("cudarpc.stats().bytes_sent")


def test_shipping_again_runs_the_new_code_everywhere_and_keeps_what_has_not_changed(project, main):
    main.do(
        "ship(pkg)\nfrom pkg import predict\nheld = [predict]\nmodel = cudarpc.actor('w', pkg.model.Model)"
    )
    assert main.do("rpc_sync('w', predict), rpc_sync('w', pkg.state.count)") == ((2222, 1111), 1)
    assert main.do("model.rpc_sync().value()") == 1111
    project.edit("pkg/base.py", "1111", "3333")
    project.edit("pkg/model.py", "return DOUBLE", "return -DOUBLE")
    main.do("ship(pkg)")
    for function in ("pkg.predict", "predict", "held[0]", "lambda: predict()"):
        assert main.do(f"rpc_sync('w', {function})") == (-6666, 3333)
    assert main.do("predict()") == (-6666, 3333)
    assert main.do("rpc_sync('w', pkg.state.count), model.rpc_sync().value()") == (2, 1111)
    assert main.do("cudarpc.actor('w', pkg.model.Model).rpc_sync().value()") == 3333


@pytest.mark.parametrize(
    "source",
    [
        "HERE = pathlib.Path(__file__).parent\ndef rate():\n    return (HERE / 'rate.txt').read_text()",
        "from pkg.state import read\nRATE = read('rate.txt').decode()\ndef rate():\n    return RATE",
        "from importlib import resources\n@functools.cache\ndef rate():\n"
        "    return (resources.files('pkg') / 'rate.txt').read_text()",
    ],
)
def test_shipping_edited_data_reloads_the_modules_that_may_have_read_it(project, main, source):
    project.write("pkg/settings.py", f"import functools, pathlib\n{source}\n")
    project.write("pkg/rate.txt", "1111")
    both = "ship(pkg)\nrpc_sync('w', pkg.settings.rate), pkg.settings.rate()"
    assert main.do(f"import pkg.settings\nbefore = [pkg.predict]\n{both}") == ("1111", "1111")
    project.edit("pkg/rate.txt", "1111", "2222")
    assert main.do(both) == ("2222", "2222")
    assert main.do("pkg.model.predict is before[0]")


def test_modules_that_were_not_shipped_get_the_new_names(project, main):
    project.write(
        "user.py", "from pkg.base import SCALE, Base as B\ndef both():\n    return SCALE, B().value()\n"
    )
    main.do("import user\nship(pkg, user)\nrpc_sync('w', user.both)")
    project.edit("pkg/base.py", "1111", "3333")
    assert main.do("ship(pkg)\nrpc_sync('w', user.both), user.both()") == ((3333, 3333),) * 2


def test_new_files_appear_and_deleted_files_go(project, main):
    assert main.do("ship(pkg)\nrpc_sync('w', pkg.state.late, ('extra',))") == "extra"
    (project.folder / "pkg/extra.py").unlink()
    project.write("pkg/added.py", "VALUE = 'added'\n")
    assert main.do("ship(pkg)\nrpc_sync('w', pkg.state.late, ('added',))") == "added"
    with pytest.raises(ModuleNotFoundError):
        main.do("rpc_sync('w', pkg.state.late, ('extra',))")


def test_a_folder_is_importable_and_a_late_joiner_gets_it_as_it_was_shipped(project, main):
    project.write("tool.py", "def name():\n    import pkg.extra\n    return pkg.extra.VALUE\n")
    main.do(f"ship({str(project.folder)!r})\nimport tool")
    project.edit("pkg/extra.py", "'extra'", "'edited'")
    project.join("late", 2, project.process("third", has_files=False))
    assert main.do("rpc_sync('late', tool.name)") == "extra"
    main.kill()
    assert main.worker.do("import tool\nrpc_sync('late', tool.name)") == "extra"


def test_a_host_gets_each_content_once(project, main):
    data = os.urandom(5 << 20)
    (project.folder / "pkg/table.bin").write_bytes(data)
    project.join("v", 2, project.process("far", has_files=False))
    main.do("ship(pkg)")
    first = sent(main)
    assert len(data) < first < len(data) + 20_000
    project.edit("pkg/base.py", "1111", "3333")
    main.do("ship(pkg)")
    assert sent(main) - first < 10_000
    assert main.do("rpc_sync('v', pkg.state.read, ('table.bin',))") == data
    assert (project.root / "far" / f"cudarpc-code-{os.geteuid()}").stat().st_mode & 0o777 == 0o700


def test_a_cache_that_others_can_enter_is_refused(project, main):
    cache = project.root / "far" / f"cudarpc-code-{os.geteuid()}"
    cache.mkdir()
    cache.chmod(0o777)
    with pytest.raises(cudarpc.RpcError, match="only this user"):
        main.do("ship(pkg)")


@pytest.mark.parametrize("in_repository", [True, False])
def test_what_git_ignores_and_secrets_stay_here(project, main, in_repository):
    if in_repository:
        subprocess.run(["git", "init", "-q", project.folder], check=True)
    project.write(".gitignore" if in_repository else "pkg/.gitignore", "*.log\nruns/\n!keep.log\n")
    left_out = (
        ".env .env.local prod.env a.log runs/x.py id_rsa tls.key credentials.json secrets/a.txt .aws/config"
    )
    kept = ["keep.log", "secrets.py", "sub/é b.json", "tokenizer.json"]
    for name in (*left_out.split(), *kept, "venv/pyvenv.cfg"):
        project.write(f"pkg/{name}", "x = 1")
    project.write("pkg/deploy", "-----BEGIN OPENSSH PRIVATE KEY-----")
    (project.folder / "pkg/settings").symlink_to(project.folder / "pkg/.env")
    (project.folder / "pkg/loop").symlink_to(project.folder / "pkg")
    shipped = main.do("ship(pkg)\nrpc_sync('w', pkg.state.files)")
    assert shipped == sorted([*kept, *(f"{name}.py" for name in PACKAGE)])


def test_bad_input_is_refused_before_anything_is_sent(project, main):
    with open(project.folder / "pkg/weights.bin", "wb") as file:
        file.truncate(101 << 20)
    with pytest.raises(ValueError, match=r"100 MiB.*largest files are: \S*weights.bin"):
        main.do("ship(pkg)")
    (project.folder / "pkg/weights.bin").unlink()
    project.edit("pkg/base.py", "class Base:", "class Base")
    for call, error in [
        ("pkg", SyntaxError),
        ("pkg.predict", TypeError),
        ("'nowhere'", FileNotFoundError),
        ("", TypeError),
    ]:
        with pytest.raises(error):
            main.do(f"ship({call})")
    assert sent(main) == 0


def test_code_that_fails_to_load_on_a_worker_is_reported_and_not_run(project, main):
    main.do("ship(pkg)\nrpc_sync('w', pkg.predict)")
    guard = "import cudarpc; assert cudarpc.get_worker_info().name == 'main', 'not here'\nSCALE"
    project.edit("pkg/base.py", "SCALE", guard)
    with pytest.raises(cudarpc.RpcError, match=r"'w' could not load.*not here"):
        main.do("ship(pkg)")
    with pytest.raises(cudarpc.RpcError, match="ship"):
        main.do("rpc_sync('w', pkg.predict)")
    project.edit("pkg/base.py", guard, "SCALE")
    assert main.do("ship(pkg)\nrpc_sync('w', pkg.predict)") == (2222, 1111)


def test_a_traceback_has_the_lines_of_a_file_that_only_the_worker_has(project, main):
    def shown():
        try:
            cudarpc.rpc_sync("w", __import__("pkg").model.fail)
        except ValueError as error:
            return "".join(traceback.format_exception(error))

    main.do("ship(pkg)\nrpc_sync('w', pkg.predict)")
    main.run(os.rename, project.root / "far", project.root / "moved")
    assert 'raise ValueError("one")' in main.run(shown)
