"""Chooses a step far enough ahead that every rank learns of a decision before reaching it."""

import math
import time
from collections.abc import Iterable

from debug_agent.agent.daemon.peers import Peer

PAUSE_SECONDS = 1.5
PAUSE_STEPS = 3


def is_paused(peer: Peer) -> bool:
    quiet = time.monotonic() - peer.stepped
    return quiet > PAUSE_SECONDS and (not peer.pace or quiet * peer.pace > PAUSE_STEPS)


def coming_step(peers: Iterable[Peer], seconds: float) -> int:
    """The first step that no peer is expected to start within `seconds`."""

    def ahead(peer: Peer) -> int:
        if is_paused(peer):
            return 0
        # A slow step may end at any moment, however little of it has passed.
        return math.ceil(peer.pace * seconds)

    return max((peer.report.step + 1 + ahead(peer) for peer in peers), default=0)
