"""python -m debug_agent.doctor FRAMEWORK RESULTS [DEVICE]: adds a line of JSON for each check."""

import json
import sys
import traceback
from importlib import import_module
from pathlib import Path

from debug_agent.doctor.checks import DoesNotApply, Workload
from debug_agent.doctor.probing import Probing, private_agent


def examine(workload: Workload, probing: Probing, results: Path) -> None:
    for name, check in workload.checks().items():
        try:
            outcome, detail = "ok", check(probing)
        except DoesNotApply as reason:
            outcome, detail = "does not apply", str(reason)
        except Exception as error:  # noqa: BLE001  (any failure is a finding)
            outcome, detail = "FAILED", f"{type(error).__name__}: {error}"
            traceback.print_exc()
        found = {"device": workload.device, "check": name, "outcome": outcome, "detail": detail}
        with results.open("a") as file:
            print(json.dumps(found), file=file)


def main(framework: str, results: str, device: str = "") -> None:
    with private_agent() as probing:
        for workload in import_module(f"debug_agent.doctor.with_{framework}").workloads():
            if workload.device.startswith(device):
                examine(workload, probing, Path(results))


main(*sys.argv[1:])
