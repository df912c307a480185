"""What people define in a notebook or a script means the same on the worker that it is sent to."""

import functools
import textwrap
import threading

import pytest

_library_lock = threading.Lock()


def guarded(function):
    @functools.wraps(function)
    def wrapper():
        with _library_lock:
            return function()

    return wrapper


# Each defines `probe`, whose result must be the same on a worker as here.
DEFINITIONS = {
    "lru_cache": """
        @functools.lru_cache(maxsize=32, typed=True)
        def fib(n):
            "Doc."
            return n if n < 2 else fib(n - 1) + fib(n - 2)

        class Shape:
            @functools.cache
            def area(self, side):
                return side * side

            @functools.cached_property
            def corners(self):
                return [4]

        def probe():
            shape = Shape()
            return fib(60), fib.cache_parameters(), fib.__doc__, shape.area(3), shape.corners is shape.corners
    """,
    "submodule": """
        import xml.dom.pulldom

        def probe():
            return xml.dom.pulldom.START_ELEMENT
    """,
    "object among the constants": """
        def probe():
            return "placeholder"

        constants = [range(3) if each == "placeholder" else each for each in probe.__code__.co_consts]
        probe.__code__ = probe.__code__.replace(co_consts=tuple(constants))
    """,
    "a library's class method": """
        import fractions

        parse = fractions.Fraction.from_float

        def probe():
            return parse(0.5)
    """,
    "dataclass": """
        @dataclasses.dataclass
        class Base:
            items: list = dataclasses.field(default_factory=list)
            _: dataclasses.KW_ONLY
            rate: float = 0.1

        def probe():
            @dataclasses.dataclass
            class Child(Base):
                depth: int = 2

            missing = dataclasses.fields(Base)[0].default is dataclasses.MISSING
            return dataclasses.asdict(Child()), missing, dataclasses.replace(Base(), rate=1).rate
    """,
    "slots": """
        @dataclasses.dataclass(slots=True, frozen=True)
        class Point:
            x: int = 1

        class Pair:
            __slots__ = ("left", "__right")

            def __init__(self):
                self.left = self.__right = 2

        pair = Pair()

        def probe():
            return Point().x, hasattr(Point(), "__dict__"), hasattr(Pair(), "__dict__"), pair._Pair__right
    """,
    "enum": """
        class Planet(enum.Enum):
            EARTH = 5.9, 6.3
            HOME = 5.9, 6.3

            def __init__(self, mass, radius):
                self.mass = mass

        class Level(enum.IntEnum):
            def __new__(cls, value, label):
                member = int.__new__(cls, value)
                member._value_, member.label = value, label
                return member

            LOW = 1, "low"

        class Access(enum.Flag):
            NONE, READ, WRITE = 0, 1, 2
            BOTH = READ | WRITE

        def probe():
            both = Access.READ | Access.WRITE
            names = [list(each.__members__) for each in (Planet, Access)]
            return Planet.EARTH.mass, Planet["HOME"].name, Level(1).label, both is Access.BOTH, names
    """,
    "singledispatch": """
        @functools.singledispatch
        def describe(value):
            return "other"

        @describe.register
        def _(value: int):
            return "int"

        class Printer:
            @functools.singledispatchmethod
            def show(self, value):
                return "other"

            @show.register
            def _(self, value: str):
                return "str"

            twice = functools.partialmethod(lambda self, factor, x: factor * x, 2)

        def probe():
            return describe(1), describe(""), Printer().show(""), Printer().twice(4)
    """,
    "typing": """
        Id, T, P = typing.NewType("Id", int), typing.TypeVar("T"), typing.ParamSpec("P")

        class Box(typing.Generic[T]):
            def apply(self, f: typing.Callable[P, T], *args: P.args) -> Id:
                return Id(f(*args))

        class Row(typing.NamedTuple):
            x: int = 3

        class Options(typing.TypedDict, total=False):
            rate: float

        @typing.runtime_checkable
        class Sized(typing.Protocol):
            def __len__(self): ...

        def probe():
            return Box[int]().apply(abs, -1), Row()._asdict(), Options(rate=1), isinstance([], Sized)
    """,
    "subclass hooks": """
        class Plugin(abc.ABC):
            known = {}

            def __init_subclass__(cls, *, key):
                cls.known[key + cls.suffix] = cls

            @abc.abstractmethod
            def run(self): ...

        class Doubler(Plugin, key="double"):
            suffix = "r"

            def run(self):
                return 2

        def probe():
            subclasses = [each.__name__ for each in Plugin.__subclasses__()]
            return list(Plugin.known), Plugin.known["doubler"]().run(), subclasses, Plugin.__abstractmethods__
    """,
    "nesting": """
        WIDTH = 7

        class Outer:
            class Inner:
                pass

        def probe():
            class Local:
                width = WIDTH

            return Local.width, Outer.Inner.__qualname__
    """,
    "shared variables": """
        def make():
            total = 0

            def add():
                nonlocal total
                total += 1

            return add, lambda: total

        add, read = make()

        def probe():
            before = read()
            add()
            return read() - before
    """,
    "sentinels and locks": """
        UNSET = object()

        class Store:
            lock = threading.Lock()

            def get(self, default=UNSET):
                with self.lock:
                    return default is UNSET

        def probe():
            return Store().get(), Store().get(UNSET), Store().get(object())
    """,
    "a library's decorator": """
        from tests.programs.test_definitions import guarded

        @guarded
        def probe():
            return 1
    """,
    "compiled and scripted": """
        @torch.compile(backend="eager", fullgraph=True)
        def compiled(x, is_compiling=torch.compiler.is_compiling):  # torch 2.11 would not find a global
            return x + is_compiling()

        scripted = torch.jit.CompilationUnit("def twice(x):\\n  return 2 * x\\n").twice

        def probe():
            return compiled(torch.ones(1)).item(), scripted(torch.ones(1)).item()
    """,
    "torch": """
        class Triple(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return x.clone()

            @staticmethod
            def backward(ctx, gradient):
                return 3 * gradient

        class Net(torch.nn.Module):
            def forward(self, x):
                return Triple.apply(x)

        @torch.no_grad()
        def grad_mode():
            return torch.is_grad_enabled()

        @contextlib.contextmanager
        def five():
            yield 5

        def probe():
            with five() as value:
                x = torch.ones(1, requires_grad=True)
                return torch.autograd.grad(Net()(x), x)[0].item(), grad_mode(), value
    """,
}


@pytest.mark.parametrize("name", DEFINITIONS)
def test_a_definition_means_the_same_on_arrival(cell, name):
    there = cell(f"{textwrap.dedent(DEFINITIONS[name])}\n[on(probe), on(probe), on(on, probe, to='b')]")
    assert there == [cell("probe()")] * 3
