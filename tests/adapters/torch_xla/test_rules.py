"""Rules on lazy tensors, whose results arrive after their step has ended."""

import numpy as np
import torch
import torch_xla

from debug_agent import adapters
from debug_agent.agent.analysis.why import why
from tests.adapters.torch_xla.lazy_programs import counted, here, mlp


def test_a_planted_nan_is_named_and_dumped_with_no_extra_execution(watch):
    model = mlp().to("xla")
    watch('[rule.r]\nwhen = "nonfinite"\nthen = ["dump"]', model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with counted() as counts:
        for level in 2.0, 3.0, -1.0:
            output = model(torch.ones(3, 4).to("xla"))
            root = adapters.inspect(torch.tensor([level, 4]).to("xla").sqrt(), "root")
            (output * root).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            torch_xla.sync()
        dumps = watch.dumps("site = 'root' AND tensor = 'output'")
    fault = why(watch.agent.store(), watch.run).fault
    assert [fault[key] for key in ("site", "step", "phase")] == ["root", 2, "forward"]
    np.testing.assert_array_equal(dumps[0]["value"], [np.nan, 2])
    assert counts["execution"] == 3


def test_a_recompiles_rule_needs_no_explain_section(watch):
    x = torch.arange(37.0).to("xla")
    watch('[rule.r]\nwhen = "recompiles"\ncount = 2\nwindow = 4')
    for step in range(4):
        _kept = x[: step + 2].sum()
        torch_xla.sync(), (line := here())
    assert watch.values("SELECT count(*) FROM events WHERE kind = 'rule'")[0] >= 1
    assert why(watch.agent.store(), watch.run).fault["source"] == line
    assert watch.rows("FROM events WHERE kind = 'compilation'") == []
