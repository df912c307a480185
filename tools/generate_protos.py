"""Regenerate cudarpc/_proto from protos/, or with --check, fail if it is out of date."""

import argparse
import sys
import tempfile
from pathlib import Path

from grpc_tools import protoc

ROOT = Path(__file__).resolve().parent.parent
TARGET = ROOT / "cudarpc" / "_proto"


def generate() -> dict[str, str]:
    sources = sorted(str(path) for path in (ROOT / "protos").rglob("*.proto"))
    with tempfile.TemporaryDirectory() as out:
        if protoc.main(
            ["protoc", f"-I{ROOT / 'protos'}", f"--python_out={out}", f"--pyi_out={out}", *sources]
        ):
            sys.exit("protoc failed")
        generated = {path.name: path.read_text() for path in Path(out).rglob("*_pb2.py*")}
    generated = {
        name: text.replace("from cudarpc.v1 import", "from cudarpc._proto import")
        for name, text in generated.items()
    }
    # Users generate stubs of their own from this file. In the default pool, the two would clash.
    generated["functions_pb2.py"] = generated["functions_pb2.py"].replace(
        "_descriptor_pool.Default()", "_descriptor_pool.DescriptorPool()"
    )
    return generated


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check
    generated = generate()
    if check:
        if generated != {path.name: path.read_text() for path in TARGET.glob("*_pb2.py*")}:
            sys.exit("cudarpc/_proto does not match protos/. Run `make protos`.")
        return
    for name, text in generated.items():
        (TARGET / name).write_text(text)


if __name__ == "__main__":
    main()
