"""What a copied function writes stays on the worker, and what its caller changes wins."""

import textwrap
import weakref

import pytest
import torch

import cudarpc
from tests.puppets import eventually, state

# Each defines `bump`, which counts its calls.
COUNTERS = {
    "an item of a global": "cache = {}\ndef bump():\n cache[len(cache)] = 0\n return len(cache)",
    "an assigned global": "count = 0\ndef bump():\n global count\n count += 1\n return count",
    "a global that only the worker has": """
        def bump():
            global made
            made = made + 1 if "made" in globals() else 1
            return made
    """,
    "through globals()": "def bump():\n globals()['n'] = globals().get('n', 0) + 1\n return globals()['n']",
    "in a helper": "n = 0\ndef add():\n global n\n n += 1\ndef bump():\n add()\n return n",
    "in an inner function": """
        n = 0
        def bump():
            def add():
                global n
                n += 1
            add()
            return n
    """,
    "a deleted global": """
        fresh, n = True, 0
        def bump():
            global fresh, n
            try:
                del fresh
            except NameError:
                pass
            n += "fresh" not in globals()
            return n
    """,
    "an assigned cell": """
        def make(n=0):
            def bump():
                nonlocal n
                n += 1
                return n
            return bump
        bump = make()
    """,
    "a list in a cell": "bump = (lambda log: lambda: log.append(0) or len(log))([])",
    "a default": "def bump(log=[]):\n log.append(0)\n return len(log)",
    "a keyword's default": "def bump(*, log=[]):\n log.append(0)\n return len(log)",
    "a function's attribute": "def bump():\n bump.n = getattr(bump, 'n', 0) + 1\n return bump.n",
    "a decorated function's attribute": """
        @torch.no_grad()
        def other(): pass
        other.n = 0
        def bump():
            other.n += 1
            return other.n
    """,
    "a class's attribute": "class A: log = []\ndef bump():\n A.log.append(0)\n return len(A.log)",
    "an object": "import types\nbox = types.SimpleNamespace(n=0)\ndef bump():\n box.n += 1\n return box.n",
    "a bound method": "log = []\nadd = log.append\ndef bump():\n add(0)\n return len(log)",
    "a tuple's list": "both = [], []\ndef bump():\n both[0].append(0)\n return len(both[0])",
    "a tensor": "total = torch.zeros(1)\ndef bump():\n return total.data.add_(1).item()",
    "a list of tensors": "rows = [torch.ones(1)]\ndef bump():\n rows.append(0)\n return len(rows) - 1",
    "an array": "import numpy\ntotal = numpy.zeros(1)\ndef bump():\n total[0] += 1\n return total[0]",
    "a large list": "log = list(range(50_000))\ndef bump():\n log.pop()\n return 50_000 - len(log)",
    "an iterator": "numbers = iter([1, 2, 3, 4, 5])\ndef bump():\n return next(numbers)",
    "a cache": "@functools.cache\ndef log(): return []\ndef bump():\n log().append(0)\n return len(log())",
    "under a lock": """
        lock, n = threading.Lock(), 0
        def bump():
            global n
            with lock:
                n += 1
                return n
    """,
}


@pytest.mark.parametrize("name", COUNTERS)
def test_a_write_stays_until_the_cell_is_run_again(cell, name):
    source = f"{textwrap.dedent(COUNTERS[name])}\n[on(bump), on(lambda: bump()), on(bump)]"
    assert cell(source) == [1, 2, 3]
    assert cell("on(on, bump, to='b'), on(bump, to='b')") == (4, 1)
    if "globals()" not in source or "fresh" in source:  # the others' cells give their global no value
        assert cell(source) == [1, 2, 3]


def test_a_generator_of_random_numbers_goes_on(cell):
    source = """
        import random
        ours, torchs = random.Random(0), torch.Generator().manual_seed(0)
        def draw(): return ours.random(), torch.rand(1, generator=torchs).item()
        [on(draw) for _ in range(3)], [draw() for _ in range(3)]
    """
    there, here = cell(source)
    assert there == here


def test_the_callers_change_wins_and_the_rest_stays(cell):
    source = """
        cache, count = {}, 0
        def bump():
            global count
            count += 1
            cache[count] = 0
            return len(cache), count
        on(bump), on(bump), cache, count
    """
    assert cell(source) == ((1, 1), (2, 2), {}, 0)
    assert cell("count = 10\non(bump), on(lambda: count)") == ((3, 11), 11)
    assert cell("cache['mine'] = 0\non(bump)") == (2, 12)
    # Python gives the last of these dicts the address of the one that was sent, if that is free.
    assert cell("cache = {}\non(bump), on(bump)") == ((1, 13), (2, 14))
    assert cell("cache = {}\ncache = {}\non(bump)") == (1, 15)


def test_a_reset_to_the_values_that_a_tensor_already_has_is_a_change(cell):
    source = """
        total, layer = torch.zeros(1), torch.nn.Linear(1, 1)
        initial = {"weight": torch.zeros(1, 1), "bias": torch.zeros(1)}
        layer.load_state_dict(initial)
        def bump(): return total.add_(1).item(), layer.bias.data.add_(1).item()
        on(bump), on(bump)
    """
    assert cell(source) == ((1, 1), (2, 2))
    assert cell("total.zero_()\non(bump)") == (1, 3)
    assert cell("layer.load_state_dict(initial)\non(bump)") == (2, 1)


def test_calls_that_overlap_share_what_they_assign_and_not_what_they_read(cell):
    source = """
        from tests import handlers
        total, lock = 0, threading.Lock()

        def add():
            global total
            handlers.pass_gate("overlap")
            with lock:
                total += STEP
            return STEP

        futures = []
        for STEP in range(1, 6):
            futures.append(cudarpc.rpc_async("a", add))
        on(handlers.open_gate, "overlap")
        cudarpc.futures.wait_all(futures), on(lambda: total)
    """
    assert cell(source) == ([1, 2, 3, 4, 5], 15)


def test_a_running_call_sees_what_a_later_function_assigns(cell):
    source = """
        from tests.puppets import eventually
        started, stop = [], False

        def run():
            started.append(True)
            eventually(lambda: stop)
            return stop

        running = cudarpc.rpc_async("a", run)
        eventually(lambda: on(lambda: started))

        def halt():
            global stop
            stop = "halted"

        on(halt) or running.wait()
    """
    assert cell(source) == "halted"


def test_new_lambdas_share_a_local_variable_and_another_run_does_not(cell):
    source = """
        def run():
            log, row = [], torch.zeros(2)[0]
            return [on(lambda: log.append(i) or (log, row.add_(1).item())) for i in range(2)]
        run(), run()
    """
    assert cell(source) == ([([0], 1), ([0, 1], 2)],) * 2


def test_a_list_that_cannot_be_told_from_an_earlier_one_is_refused(cell):
    cell("weight = torch.ones(1)\nmake = lambda rows: lambda: rows.pop()\nrows = [weight, weight]\nNone")
    with pytest.raises(cudarpc.SerializationError, match="earlier call has changed a list"):
        cell("on(make(rows)), on(make(rows))")


TRAINING = """
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    def predict(): return model.eval()(torch.ones(2)).item()
    def backward(): model(torch.ones(2)).square().backward()
    def step(): optimizer.step(), optimizer.zero_grad()
    steps = [predict, backward, step, backward, step, predict]
    [on(each) for each in steps], [each() for each in steps]
"""


def test_globals_that_share_tensors_do_so_when_they_arrive_apart(cell):
    there, here = cell(TRAINING)
    assert there == here
    assert here[0] != here[-1]


def test_a_global_inside_another_is_the_same_object(cell):
    source = """
        log = []
        holder = {"log": log}
        on(lambda: log.append(1)), on(lambda: holder["log"].append(2)), on(lambda: log)
    """
    assert cell(source)[-1] == [1, 2]


def test_a_function_in_a_kept_value_sees_the_callers_change(cell):
    cell("scale = 2\ntable = {'f': lambda: scale}\non(lambda: table.update(used=True))")
    assert cell("scale = 3\non(lambda: table['f']())") == 3


def test_a_class_and_a_function_share_their_globals(cell):
    source = """
        log, model = [], None
        class Reader:
            def read(self): return log, model
        def load():
            global model
            model = log.append(1) or "loaded"
        reader = cudarpc.actor("a", Reader).rpc_sync()
        reader.read(), on(load), reader.read()
    """
    assert cell(source) == (([], None), None, ([1], "loaded"))


SCORERS = {
    "a class's global": "class Scorer:\n def __call__(self): return weight.sum()\nscore = Scorer()",
    "a class's attribute": "class S:\n w = weight\n def __call__(self): return self.w.sum()\nscore = S()",
    "a function's global": "def score(): return weight.sum()",
    "in a list": "weights = [weight]\ndef score(): return weights[0].sum()",
    "also an argument": "score = functools.partial(lambda same: (weight + same).sum() / 2, weight)",
    "through a third worker": "def score(): return on(lambda: weight.sum(), to='b')",
}


@pytest.mark.parametrize("name", SCORERS)
def test_a_global_weight_gets_every_gradient(cell, name):
    def gradient_after(source):
        return cell(f"weight.grad = None\n{source}\nweight.grad.item()")

    cell(f"weight = torch.ones(1, requires_grad=True)\n{SCORERS[name]}\nNone")
    assert gradient_after("for _ in range(3): on(score).backward()") == 3
    assert gradient_after("for loss in [on(score) for _ in range(3)]: loss.backward()") == 3
    at_once = "sum(cudarpc.futures.wait_all([cudarpc.rpc_async('a', score) for _ in range(3)])).backward()"
    assert gradient_after(at_once) == 3
    assert cell("weight.data.mul_(5)\non(score).item()") == 5
    assert gradient_after("on(score).backward()") == 1
    in_context = """
        with cudarpc.autograd.context() as context:
            cudarpc.autograd.backward(context, [on(score) + on(score)])
            gradient = cudarpc.autograd.get_gradients(context)[weight].item()
        gradient
    """
    assert cell(in_context) == 2


USES_A_GLOBAL_WEIGHT = """
    weight, x = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True)
    class Model(torch.nn.Module):
        def forward(self, x): return weight * x
        def train_alone(self): return self(2).backward() or weight.grad.item()
        def hold(self): self.weight = weight
        def make_optimizer(self):
            global optimizer
            optimizer = torch.optim.SGD([weight], lr=1)
        def gradient(self): return weight.grad.item()
    None
"""


@pytest.mark.parametrize(
    "model",
    [
        "cudarpc.actor('a', Model).rpc_sync().forward",
        "cudarpc.remote('a', Model).rpc_sync().forward",
        "cudarpc.nn.RemoteModule('a', Model)",
        "lambda x, far=cudarpc.actor('a', Model): on(lambda x: far.rpc_sync().forward(x), x, to='b')",
    ],
)
def test_a_backward_that_would_lose_a_global_weights_gradient_raises(cell, model):
    cell(USES_A_GLOBAL_WEIGHT)
    assert cell(f"model = {model}\ntorch.autograd.grad(model(x), x)[0].item()") == 1
    with pytest.raises(RuntimeError, match=r"lose the gradient of a tensor of shape \(1,\).* worker 'a'"):
        cell("model(x).backward()")
    assert cell("x.grad") is None


@pytest.mark.parametrize(
    "backward",
    [
        "cudarpc.actor('a', Model).remote().forward(x).backward()",
        "stages = [cudarpc.nn.RemoteModule('a', Model)]\n"
        "cudarpc.nn.Pipeline(stages).step(x.data, target=x.data, loss_fn=torch.nn.functional.mse_loss)",
    ],
)
def test_so_does_one_that_starts_on_the_worker_at_the_callers_request(cell, backward):
    cell(USES_A_GLOBAL_WEIGHT)
    with pytest.raises(RuntimeError, match="lose the gradient"):
        cell(backward)


@pytest.mark.parametrize("claim", ["hold", "make_optimizer"])
def test_a_worker_may_train_its_copy_of_a_global_weight(cell, claim):
    cell(USES_A_GLOBAL_WEIGHT)
    assert cell("model = cudarpc.actor('a', Model).rpc_sync()\nmodel.train_alone()") == 2
    assert cell(f"model.{claim}()\nfor _ in range(3): model.forward(x).backward()\nmodel.gradient()") == 5


WATCHING = "from tests.programs.test_copied_state import alive, watch\nNone"
_watched = []


def watch(tensor):
    _watched[:] = [weakref.ref(tensor.untyped_storage())]


def alive():
    return _watched[0]() is not None


def test_a_worker_keeps_no_tensor_that_it_has_not_written_to(cell):
    cell(WATCHING)
    cell("data = [torch.ones(4)]\non(lambda: watch(data[0]))")
    eventually(lambda: not cell("on(alive)"))


@pytest.mark.parametrize("change", ["del data", "data[0].add_(5)\non(lambda: data and None)"])
def test_a_worker_drops_what_it_wrote_to_with_the_original(cell, change):
    cell(WATCHING)
    assert cell("data = [torch.ones(4)]\non(lambda: watch(data[0].add_(1))), on(lambda: alive())")[1]
    cell(f"{change}\nNone")
    eventually(lambda: not cell("on(lambda: alive())"))


def test_the_caller_keeps_nothing_alive_and_can_still_swap_its_weights(cell):
    cell(WATCHING)
    source = """
        model, data = torch.nn.Linear(1, 1), [torch.ones(4)]
        with torch.no_grad():
            watch(data[0]), on(lambda: (data, model) and None)
        del data
        alive()
    """
    assert not cell(source)
    cell("torch.utils.swap_tensors(model.bias, torch.nn.Parameter(torch.ones(1)))")
    assert cell("on(lambda: model.bias.item())") == 1


def watch_a_write():
    data = [torch.ones(4)]
    state["data"] = data
    cudarpc.rpc_sync("keeper", lambda: watch(data[0].add_(1)))


def test_a_worker_drops_what_came_from_one_that_is_lost(stage):
    keeper, sender = stage.group(["keeper", "sender"])
    sender.run(watch_a_write)
    assert keeper.run(alive)
    sender.kill()
    eventually(lambda: not keeper.run(alive))
