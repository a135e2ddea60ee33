"""One tensor that the kernel is to measure."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from debug_agent.adapters.torch.cuda.keeping import Keep
from debug_agent.adapters.torch.cuda.promise import Promise
from debug_agent.adapters.torch.cuda.sources import Source


class Request(NamedTuple):
    source: Source
    checksum: bool
    keep: Keep | None
    promise: Promise
    histogram: bool = False


def histogram_numbers(requests: Sequence[Request]) -> list[int]:
    """Numbers the requests that want a histogram from 1. The others get 0."""
    numbers = itertools.count(1)
    return [next(numbers) if request.histogram else 0 for request in requests]
