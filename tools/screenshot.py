"""Regenerates docs/images/ui.png from a real run: `python -m tools.screenshot [FILE]`."""

import sys
import tempfile
from pathlib import Path

from tests.agent.ui.browser import chromium, serve
from tests.harness import ROOT, Agent

CONFIG = """
    [probe.blocks]
    match = ["embed", "blocks.*.{attn,up,down}", "head"]

    [rule.blowup]
    when = "nonfinite"
    match = ["embed", "blocks.*.{attn,up,down}", "head"]
    then = ["dump"]
"""

# The feed-forward blocks are in float16, and the learning rate's warm-up has no end.
TRAIN = """\
    import torch
    from torch import nn

    from debug_agent import adapters


    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.LayerNorm(32)
            self.attn = nn.MultiheadAttention(32, 4, batch_first=True)
            self.up, self.down = nn.Linear(32, 64), nn.Linear(64, 32)

        def forward(self, x):
            y = self.norm(x)
            x = x + self.attn(y, y, y, need_weights=False)[0]
            with torch.autocast("cpu", torch.float16):
                return x + self.down(self.up(x).relu())


    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(50, 32)
            self.blocks = nn.Sequential(*(Block() for _ in range(4)))
            self.norm, self.head = nn.LayerNorm(32), nn.Linear(32, 50)

        def forward(self, tokens):
            return self.head(self.norm(self.blocks(self.embed(tokens))))


    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = Model()
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    warm_up = torch.optim.lr_scheduler.ExponentialLR(optimizer, 1.07)
    bad_steps = 0
    while bad_steps < 6:
        tokens = torch.randint(50, (4, 16))
        targets = (tokens * 7 + torch.randint(3, (4, 16))) % 50
        loss = nn.functional.cross_entropy(model(tokens).mT, targets)
        adapters.note(loss=loss)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        warm_up.step()
        bad_steps += not loss.isfinite()
"""


def main(output: Path) -> None:
    with tempfile.TemporaryDirectory() as directory, chromium() as browser:
        agent = Agent(directory)
        try:
            agent.write(CONFIG)
            agent.script(TRAIN)
            # Run this way, its source lines do not name the temporary directory.
            command = [sys.executable, "-c", "import runpy; runpy.run_path('train.py')"]
            agent.run(*command, env={"DEBUG_AGENT_RUN": "warm-up"})
            page = browser.new_page(viewport={"width": 1200, "height": 600}, device_scale_factor=2)
            page.goto(serve(agent, "--store", agent.url))
            page.locator(".fault").wait_for()
            page.locator(".plot canvas").first.wait_for()
            last = page.locator(".card:has(.plot)").bounding_box()
            area = {"x": 0, "y": 0, "width": 1200, "height": last["y"] + last["height"] + 12}
            page.screenshot(path=output, full_page=True, clip=area)
        finally:
            agent.close()
    print(f"wrote {output}")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else ROOT / "docs/images/ui.png")
