"""`when = "rank_drift"`: replicas of a tensor differ. agent/daemon/cluster/drift.py compares."""

from typing import Any, ClassVar

from debug_agent.diagnosis.condition import Condition


class Kind(Condition):
    when = "rank_drift"
    defaults: ClassVar[dict[str, Any]] = {
        "tensors": ["weight"],
        "tolerance": 0,
        "groups": None,
        "known_replicas": False,
    }
    compared_by_agent = True
