"""A signal handler may raise at any point of our code."""

from tests.harness import ROOT

PROGRAM = """
    import gc, jax, jax.extend
    from debug_agent import adapters
    from tests.interrupts import interrupted

    double, x = jax.jit(lambda x: adapters.inspect(2 * x, "y")), jax.numpy.ones(2)

    def work():
        with adapters.scope("block"):
            adapters.note(loss=double(x)[0])
        adapters.step()

    adapters.attach(required=True)
    jax.set_mesh(mesh := jax.make_mesh((1,), ("data",)))
    work(), work()
    compiled = double._cache_size()
    gc.disable()  # a collection would hide what waits for one
    for count, point in enumerate(interrupted(work)):
        assert jax.sharding.get_mesh() == mesh, point
        assert jax.sharding.get_abstract_mesh() == mesh.abstract_mesh, point
    assert count > 200
    assert not jax.extend.source_info_util.current_name_stack()
    assert double._cache_size() == compiled
"""


def test_an_interrupt_leaves_the_mesh_and_no_name_behind(agent):
    agent.start('[probe.p]\nmatch = "**"\nactions = ["stats", "name"]\n[step]\nsource = "user"')
    agent.python(PROGRAM, env={"DEBUG_AGENT_STRICT": None, "PYTHONPATH": ROOT})
    assert agent.values("SELECT DISTINCT site FROM stats") == ["block.y"]
