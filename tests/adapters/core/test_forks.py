"""A forked child, and the program's own use of gRPC, behave as they do without us."""

import os
import signal

from tests.harness import wait_for

WATCHING = '[probe.p]\nmatch = "**"\nactions = ["stats", "dump"]'

FORKING = """
    import multiprocessing, os, signal, subprocess, sys, time, torch
    from concurrent.futures import ThreadPoolExecutor
    from debug_agent import adapters

    def use_grpc():
        import grpc

        echo = {"Echo": grpc.unary_unary_rpc_method_handler(lambda request, _: request)}
        handlers = [grpc.method_handlers_generic_handler("Own", echo)]
        server = grpc.server(ThreadPoolExecutor(1), handlers)
        server.add_insecure_port(address := f"unix:{os.environ['TMPDIR']}/{os.getpid()}.sock")
        server.start()
        with grpc.insecure_channel(address) as channel:
            assert channel.unary_unary("/Own/Echo")(b"own", timeout=100) == b"own"
        server.stop(None).wait()

    def has_nothing_of_ours():
        assert len(os.listdir("/proc/self/task")) == 1
        assert sockets() == inherited

    def closes_its_descriptors():
        os.closerange(3, 1024)
        files = [open(os.devnull) for _ in range(20)]
        model(torch.ones(2))
        assert [file.read() for file in files] == [""] * 20

    def sockets():
        paths = [f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd")]
        return sum("socket" in os.readlink(path) for path in paths if os.path.exists(path))

    def fork(work):
        if not (child := os.fork()):
            signal.alarm(150)
            work()
            os._exit(0)
        return os.waitpid(child, 0)[1]

    def new_session():
        return subprocess.run(["true"], preexec_fn=os.setsid).returncode

    def process(work):
        (child := multiprocessing.get_context("fork").Process(target=work)).start()
        child.join()
        return child.exitcode

    def loader(work):
        options = dict(num_workers=1, multiprocessing_context="fork", timeout=150)
        return sum(torch.utils.data.DataLoader([0], collate_fn=lambda _: work() or 0, **options))

    inherited, environment = sockets(), dict(os.environ)
    adapters.attach(model := torch.nn.Linear(2, 2), required=True)
    for count, start in [
        (1, lambda: fork(has_nothing_of_ours)),
        (20, lambda: fork(closes_its_descriptors)),
        (40, new_session),
        (1, lambda: fork(use_grpc)),
        (1, lambda: process(use_grpc)),
        (1, lambda: loader(use_grpc)),
    ]:
        for _ in range(count):
            model(torch.ones(2))
            assert start() == 0
    assert "grpc" not in sys.modules and os.environ == environment
    use_grpc()
    model(torch.ones(2))
"""


def test_children_of_every_kind_end_well_and_can_use_grpc(agent):
    ended = agent.start(WATCHING).python(FORKING, env={"GRPC_VERBOSITY": "ERROR"})
    assert ended.stderr == ""
    assert len(agent.status()["ranks"]) == 1
    assert agent.values("SELECT step FROM dumps ORDER BY seq") == list(range(65))


def test_a_child_that_outlives_its_rank_does_not_keep_it_connected(agent):
    source = """
        import os, pathlib, signal
        from debug_agent import adapters

        adapters.attach(required=True)
        if child := os.fork():
            pathlib.Path("child").write_text(str(child))
            os._exit(0)
        os.closerange(0, 3)
        signal.pause()
    """
    agent.start().python(source)
    try:
        wait_for(lambda: not any(r["connected"] for r in agent.status()["ranks"]), "the rank's end")
    finally:
        os.kill(int((agent.directory / "child").read_text()), signal.SIGKILL)
