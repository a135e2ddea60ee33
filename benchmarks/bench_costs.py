"""Single costs: the kernel, its histogram, a dump, attaching, and an edit's way to the ranks."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch

from benchmarks.measure import compare, judge, watching
from debug_agent import adapters
from debug_agent.adapters.core.session import session
from debug_agent.adapters.torch.measure.tensors import summarize_host
from tests.harness import Watch

# NumPy comes first, since every framework has loaded it by then.
START = """
import time, numpy
def resident():
    return int(open("/proc/self/status").read().partition("VmRSS:")[2].split()[0]) * 1024
before, began = resident(), time.perf_counter()
{}
print(time.perf_counter() - began, resident() - before)
"""


def kernel(dtype: torch.dtype) -> None:
    x = torch.randn((512 << 20) // dtype.itemsize // 64).to(dtype).repeat(64)
    variants = {
        "only reading it (a sum of its int64 words)": lambda: nullcontext(x.view(torch.int64).sum),
        "the kernel": lambda: nullcontext(lambda: summarize_host(x, False)),
    }
    compare(f"512 MiB of {dtype}", variants, rounds=15, targets={"the kernel": 1.25})


def histogram(dtype: torch.dtype, size: int = 512 << 20) -> None:
    """The time grows with the number of powers of two that neighbouring values span."""
    normal = torch.randn(size // dtype.itemsize // 64)
    for name, values in {"normal": normal, "log-normal": (4 * normal - 10).exp()}.items():
        x = values.to(dtype).repeat(64)
        variants = {
            "statistics": lambda x=x: nullcontext(lambda: summarize_host(x, False)),
            "with a histogram": lambda x=x: nullcontext(lambda: summarize_host(x, False, True)),
        }
        title = f"{size >> 20} MiB of {name} {dtype}"
        compare(title, variants, rounds=15, targets={"with a histogram": 1.5})


def dump(watch: Watch) -> None:
    x = torch.randn(16 << 20)

    @contextmanager
    def dumping() -> Iterator[Callable[[], object]]:
        yield lambda: adapters.inspect(x, "x")
        assert adapters.flush()

    watch('[probe.p]\nmatch = "x"\nactions = "dump"\n[store]\nmax_bytes = "1GB"')
    variants = {"one copy": lambda: nullcontext(x.clone), "a dump": dumping}
    title = "Time on the training thread, for 64 MiB"
    compare(title, variants, rounds=25, calls=1, warm_up=None, targets={"a dump": 1.5})


def attaching() -> None:
    # An installed package has its bytecode; a checkout gets it on the first import.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}

    def run(statement: str) -> list[float]:
        command = [sys.executable, "-c", START.format(statement)]
        printed = subprocess.check_output(command, env=environment)
        return [float(number) for number in printed.split()]

    attach = "from debug_agent import adapters; adapters.attach(required=True)"
    run(attach)
    rounds = [(run("import grpc"), run(attach)) for _ in range(9)]
    ratios = sorted(ours[0] / theirs[0] for theirs, ours in rounds)
    megabytes = statistics.median(ours[1] for _, ours in rounds) / 1e6
    spread = f"{ratios[4]:.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    print(f"\nattach() takes {spread} of importing grpc; {judge(ratios[4] <= 2, 'at most 2x')}")
    print(f"attach() adds {megabytes:.0f} MB; {judge(megabytes <= 60, 'at most 60 MB')}")


def editing(watch: Watch) -> None:
    watch("")
    delays = []
    for number in range(21):
        began = time.perf_counter()
        wanted = watch.agent.write(f'[probe.p]\nmatch = "layer{number}"')
        while session.runtime.steps.offered.hash != wanted:
            time.sleep(0.001)
        delays.append((time.perf_counter() - began) * 1e3)
    spread = f"{statistics.median(delays):.0f} ms ({min(delays):.0f} to {max(delays):.0f})"
    print(f"an edit reaches a rank in {spread}; {judge(max(delays) <= 200, 'within 200 ms')}")


def main() -> None:
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        kernel(dtype)
        histogram(dtype)
    with watching() as watch:
        dump(watch)
        attaching()
        editing(watch)


if __name__ == "__main__":
    main()
