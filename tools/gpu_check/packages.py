"""Says what to install if this Python lacks a package that the checks need."""

import importlib.util
import sys

NEEDED = {
    "cloudpickle": "cloudpickle",
    "Cython": "Cython",
    "grpcio": "grpc",
    "numpy": "numpy",
    "protobuf": "google.protobuf",
    "pytest": "pytest",
    "rich": "rich",
    "safetensors": "safetensors",
    "scikit-learn": "sklearn",
    "setuptools": "setuptools",
    "torch": "torch",
    "xxhash": "xxhash",
}
"""The module of each package. The checks run without cryptography, or gRPC's health and reflection."""


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # its parent
        return False


def main() -> None:
    if missing := [package for package, module in NEEDED.items() if not _is_installed(module)]:
        sys.exit(f"Packages are missing. Run: {sys.executable} -m pip install {' '.join(missing)}")


if __name__ == "__main__":
    main()
