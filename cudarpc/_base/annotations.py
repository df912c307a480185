"""Reads annotations and signatures on every Python.

From 3.14 an annotation is evaluated when it is first read. It may name what exists only for a type checker,
and then reading it raises.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any

if sys.version_info >= (3, 14):
    import annotationlib


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """As `inspect.signature`, but a name that does not exist stays a forward reference."""
    if sys.version_info >= (3, 14):
        return inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)
    return inspect.signature(function)


def annotations_of(definition: Any) -> dict[str, Any]:
    """The annotations of a function or class, or their source text if they cannot be evaluated."""
    if sys.version_info >= (3, 14):
        try:
            return dict(definition.__annotations__)
        except Exception:
            return annotationlib.get_annotations(definition, format=annotationlib.Format.STRING)
    return dict(definition.__annotations__)
