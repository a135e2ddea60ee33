"""Adapters that others wrote against a release keep working.

released_numpy_adapter.py is the example of release 0.1.0, byte for byte. Never edit it.
"""

import numpy as np

from tests.harness import ROOT

CONFIG = """
    [probe.p]
    match = "state"
    actions = ["checksum", "dump", "call"]
    callback = "show"
    [rule.r]
    when = "nonfinite"
"""


def test_the_released_numpy_example(agent):
    agent.install_adapter("numpy", "released_numpy_adapter:NumpyAdapter")
    source = """
        import numpy
        from debug_agent import adapters
        adapters.register_callback("show", lambda r: print(r.step, r.call, r.extras))
        adapters.attach()
        for last in (3.0, numpy.nan):
            for _ in range(2):
                adapters.inspect({"w": numpy.array([0, 1, 2, last])}, "state", "extra")
            adapters.step()
    """
    printed = agent.start(CONFIG).python(source, env={"PYTHONPATH": ROOT / "tests/compatibility"})
    visits = [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert printed.stdout == "".join(f"{step} {call} ('extra',)\n" for step, call in visits)
    assert agent.values("SELECT step, call, path, mean, nan FROM stats ORDER BY seq") == [
        (step, call, "w", [1.5, 1][step], step) for step, call in visits
    ]
    assert agent.values("SELECT step, site FROM events WHERE kind = 'rule'") == [(1, "state")]
    dump = agent.rows("FROM dumps ORDER BY seq")[0]
    np.testing.assert_array_equal(agent.store().load(dump), [0, 1, 2, 3])


NAMES_OF_THE_RELEASE = """
    from debug_agent.adapters.core.adapter import Adapter
    from debug_agent.adapters.core.guard import Guard
    from debug_agent.adapters.core.identity import Placement
    from debug_agent.adapters.core.probes import Order, Watch
    from debug_agent.adapters.core.recorder import Record, Shot
    from debug_agent.adapters.core.rows import Shard, Subject
    from debug_agent.adapters.core.runtime import Runtime
    from debug_agent.adapters.native import summarize_array
    import numpy as np

    class Late(Adapter):
        tensor_types = (np.ndarray,)

        def placement(self):
            return Placement(3)

        def fetch(self, tensor, deliver):
            self.runtime.reader.submit(lambda: deliver(tensor))

        def inspect(self, value, site, extras):
            runtime, order = self.runtime, site.watch.orders["output"]
            recorder = runtime.recorder
            assert isinstance(runtime, Runtime) and isinstance(runtime.guard, Guard)
            assert isinstance(site.standing, Watch) and isinstance(order, Order)
            assert order.keeps_nonfinite and not (order.only_stats or order.needs_value)
            runtime.begin_step()
            shard = Shard("device:0", (0,), (8,), 0)
            subject = Subject(site.name, "output", "", "forward", "float64", value.shape, shard)
            shot = recorder.shot(order, site, subject, runtime.clock.moment.next_call(site.name))
            assert isinstance(shot, Shot) and shot.subject == subject
            recorder.span(site.watch.trace, site, "forward", recorder.stamp(), 7)
            recorder.summary(shot, summarize_array(value))
            recorder.value(shot, value.copy(), recorder.lease(shot, value.nbytes))
            order.explain("it is late")
            runtime.signal("sync")
            return value
"""


def test_the_other_names_that_the_release_offered_to_adapters(agent):
    agent.script(NAMES_OF_THE_RELEASE, "late.py")
    agent.install_adapter("numpy", "late:Late")
    config = (
        '[probe.p]\nmatch = "x"\nactions = "trace"\n[rule.r]\nwhen = "nonfinite"\nthen = "dump"'
    )
    agent.start(config).python("""
        import numpy
        from debug_agent import adapters
        adapters.attach()
        adapters.note(lr=numpy.array(0.25))
        for value in (1, numpy.nan):
            adapters.inspect(numpy.full(4, value, float), "x")
    """)
    assert agent.values("SELECT rank, step, nan FROM stats ORDER BY step") == [(3, 0, 0), (3, 1, 4)]
    assert agent.values("SELECT step, rule FROM dumps") == [(1, "r")]
    assert agent.values("SELECT duration_ns FROM spans") == [7, 7]
    assert agent.values("SELECT number FROM notes") == [0.25]
    assert agent.status()["ranks"][0]["rules"][0]["note"] == "it is late"
