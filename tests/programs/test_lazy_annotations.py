"""From Python 3.14, an annotation is evaluated when it is first read, and may name what does not exist."""

import sys
import textwrap

import pytest

pytestmark = pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once")

DEFINITIONS = {
    "a function that names what is missing": """
        def probe(count: int = 2, frame: pandas.DataFrame | None = None) -> Missing:
            return count
    """,
    "a class that names what is missing": """
        class Box:
            frame: pandas.DataFrame
            size: int = 3

            def get(self, other: Missing = None) -> Box:
                return self.size

        def probe():
            import annotationlib
            return Box().get(), annotationlib.get_annotations(Box, format=annotationlib.Format.STRING)
    """,
    "a dataclass that names itself": """
        @dataclasses.dataclass
        class Node:
            value: int
            next: Node | None = None
            frame: Missing = None

        def probe():
            return dataclasses.asdict(dataclasses.replace(Node(1, Node(2)), value=3))
    """,
    "annotations that are read there": """
        Count = int

        class Base:
            Size = float
            count: Count
            size: Size

        class Pair(typing.NamedTuple):
            first: Count

        class Row(typing.TypedDict):
            key: Count

        def scale(x: Count) -> list[Count]: ...

        def probe():
            return [typing.get_type_hints(each) for each in (Base, Pair, Row, scale)]
    """,
    "a decorated function": """
        @torch.no_grad()
        @functools.cache
        def cached(x: Missing):
            return x

        @cudarpc.functions.async_execution
        def later(x: Missing): ...

        def probe():
            return cached(1), later(2)
    """,
    "a class inside a function": """
        Count = int

        def probe():
            @dataclasses.dataclass
            class Local:
                count: Count = 1
            return typing.get_type_hints(Local)
    """,
    "type parameters and a constant slice": """
        type Pair[T] = tuple[T, T]

        class Stack[T: int](list[T]):
            def top[U](self, default: U) -> T | U:
                return self[-1:] or default

        def probe():
            return Stack([1, 2]).top(0), "abc"[1:2]
    """,
}


@pytest.mark.parametrize("name", DEFINITIONS)
def test_a_definition_means_the_same_on_arrival(cell, name):
    source = textwrap.dedent(DEFINITIONS[name])
    *there, here = cell(f"{source}\n[on(probe), on(probe), on(on, probe, to='b'), probe()]")
    assert there == [here] * 3


def test_a_batched_function_that_names_what_is_missing(cell):
    source = """
        @cudarpc.functions.batched(max_wait=0)
        def doubled(items: list[Missing]) -> list[Missing]:
            return [2 * each for each in items]

        on(doubled, 4)
    """
    assert cell(source) == 8


SCRIPT = """
    import torch, cudarpc

    class Box:
        size: int
        made = []

    class Layer(torch.nn.Linear):
        def forward(self, x: Missing):
            return super().forward(x)

    @cudarpc.expose
    def served(x: Missing): ...

    def is_own(box):
        return type(box) is Box

    if __name__ == "__main__":
        Box.__annotations__  # which stores them in the class, in this process alone
        with cudarpc.local_cluster(["a"]):
            print(cudarpc.rpc_sync("a", is_own, (Box(),)))
            stage = cudarpc.nn.RemoteModule("a/cpu", Layer, (1, 2))
            print(list(cudarpc.nn.Pipeline([stage])(torch.ones(4, 1)).shape))
"""


def test_reading_a_classs_annotations_does_not_make_it_another_class(python):
    assert python.run(python.write("script.py", SCRIPT)) == ["True", "[4, 2]"]
