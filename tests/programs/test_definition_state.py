"""What a worker keeps of a class or a function that it was sent, and what the sender's changes replace."""

COUNTER = """
    TOTAL, STEP = 0, 1

    def add():
        global TOTAL
        TOTAL += STEP
        return TOTAL

    class Counter:
        count, label = 0, "first"

        def bump(self):
            Counter.count += 1
            return Counter.count, add(), self.label

    counter = cudarpc.actor("a", Counter).rpc_sync()
    [counter.bump() for _ in range(3)][-1]
"""


def test_mentioning_a_class_leaves_its_state_alone(cell):
    assert cell(COUNTER) == (3, 3, "first")
    assert cell("on(lambda: (add, Counter.count))[1], counter.bump()") == (3, (4, 4, "first"))
    # The copy that another worker passes on is the same class, and does not bring its own state.
    assert cell("on(lambda: on(lambda: Counter.count), to='b'), counter.bump()") == (4, (5, 5, "first"))
    assert cell("on(lambda: Counter) is Counter, Counter.count, TOTAL") == (True, 0, 0)


def test_what_the_sender_changes_arrives_and_the_rest_stays(cell):
    cell(COUNTER)
    changed = "STEP, Counter.label = 10, 'second'\non(id, Counter) and counter.bump()"
    assert cell(changed) == (4, 13, "second")
    assert cell("Counter.bump = lambda self: -add()\non(id, Counter) and counter.bump()") == -23


def test_a_cell_that_is_run_again_starts_afresh(cell):
    assert cell(COUNTER) == cell(COUNTER) == (3, 3, "first")


def test_a_change_inside_a_classs_global_arrives(cell):
    source = """
        config, weight = {"scale": 2}, torch.ones(2)

        class Model:
            def __call__(self):
                return (config["scale"] * weight).tolist()

        on(Model())
    """
    assert cell(source) == [2, 2]
    assert cell("config['scale'] = 3\non(Model())") == [3, 3]
    assert cell("weight.numpy()[0] = 5\non(Model())") == [15, 3]


def test_a_class_with_no_instances_keeps_its_state(cell):
    source = """
        class Tally:
            count = 0

        def bump():
            Tally.count += 1
            return Tally.count

        import gc
        [on(bump), on(gc.collect), on(bump)][::2]
    """
    assert cell(source) == [1, 2]


def test_each_call_of_a_function_has_the_globals_of_its_moment(cell):
    source = """
        class Scaler:
            def scale(self):
                return RATE

        def rate():
            return Scaler and RATE

        futures = []
        for RATE in range(20):
            futures.append(cudarpc.rpc_async("a", rate))
        cudarpc.futures.wait_all(futures)
    """
    assert cell(source) == list(range(20))


REDEFINING = """
    import dataclasses, functools, os, torch, cudarpc

    def scaled(factor):
        return lambda f: functools.wraps(f)(lambda: factor * f())

    def power(x, exponent=2): return x**exponent
    def shift(x, *, by=1): return x + by
    def patched(x=1): return x
    @scaled(2)
    def one(): return 1
    class Config: rate = 1
    @dataclasses.dataclass
    class Options: depth: int = 1

    def early(x=1): return x
    def keyword(*, x=1): return x
    @torch.no_grad()
    def wrapped(x=1): return x
    def with_lambda(steps=[lambda: 1]): return steps[0]()

    # Defined once, so each process runs its own, whatever the default came to there.
    def whose(pid=os.getpid()): return pid
    @functools.cache
    def cached(): return os.getpid()

    def report():
        on = functools.partial(cudarpc.rpc_sync, "worker1")
        print(on(power, (2,)), on(shift, (0,)), on(patched), on(one), end=" ")
        print(on(early), on(keyword), on(wrapped), on(with_lambda), end=" ")
        print(on(getattr, (Config, "rate")), on(Options))

    if __name__ == "__main__":
        early.__defaults__ = (3,)
        with cudarpc.local_cluster(1) as cluster:
            report()
            def power(x, exponent=3): return x**exponent
            def shift(x, *, by=2): return x + by
            patched.__defaults__ = wrapped.__wrapped__.__defaults__ = (2,)
            keyword.__kwdefaults__["x"] = 2
            def with_lambda(steps=[lambda: 2]): return steps[0]()
            @scaled(3)
            def one(): return 1
            class Config: rate = 2
            @dataclasses.dataclass
            class Options: depth: int = 2
            report()
            pids = {cudarpc.rpc_sync("worker1", each) for each in (whose, cached, cached)}
            hits = cudarpc.rpc_sync("worker1", lambda: cached.cache_info().hits)
            print(pids == {cluster.pid("worker1")}, hits)
"""


def test_redefining_only_a_value_runs_the_new_definition(python):
    lines = python.run(python.write("redefining.py", REDEFINING))
    assert lines == ["4 1 1 2 3 1 1 1 1 Options(depth=1)", "8 2 2 3 3 2 2 2 2 Options(depth=2)", "True 1"]
