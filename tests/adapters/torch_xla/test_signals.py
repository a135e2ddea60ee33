"""A signal handler may raise at any point of our code."""

from tests.harness import ROOT

PROGRAM = """
    import gc, torch, torch_xla
    from debug_agent import adapters
    from tests.interrupts import interrupted

    model = torch.nn.Sequential(torch.nn.Linear(2, 2)).to("xla")
    x = torch.ones(2).to("xla")

    def work():
        with adapters.scope("block"):
            y = x + 1
        model(y)
        adapters.step()
        assert torch._C._len_torch_function_stack() == 0

    adapters.attach(model, required=True)
    work(), work()
    gc.disable()  # a collection would hide what waits for one
    for count, point in enumerate(interrupted(work, KeyboardInterrupt)):
        assert torch.is_grad_enabled() and torch._C._is_torch_function_enabled(), point
    assert count > 200
"""


def test_naming_stops_after_an_interrupt(agent):
    agent.start('[probe.n]\nmatch = "**"\nactions = ["name"]\n[step]\nsource = "user"')
    agent.python(PROGRAM, env={"DEBUG_AGENT_STRICT": None, "PYTHONPATH": ROOT})
