"""Chromium, `debug-agent ui`, an agent, and a PyTorch run with a planted NaN."""

import re
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.agent.ui.browser import serve
from tests.harness import Agent, wait_for

TAG = "<img src=x onerror=alert(1)></script><!--"

CONFIG = """
    [probe.everything]
    match = "**"

    [rule.blowup]
    when = "nonfinite"
    match = "**"
    then = ["dump"]
"""
EDIT = '[probe.typo]\nmatch = "roots"\n'

TRAIN = f"""
    import sys
    from collections import OrderedDict

    import torch
    from debug_agent import adapters

    class Root(torch.nn.Module):
        def forward(self, x):
            x = torch.full_like(x, 4.0) + 0 * x
            if step >= 6:
                x[1, 3] = -1
            return x.sqrt()

    layers = {{{TAG!r}: torch.nn.Linear(4, 5), "root": Root(), "head": torch.nn.Linear(5, 1)}}
    model = torch.nn.Sequential(OrderedDict(layers))
    adapters.attach(model, run="planted", required=True)
    step = 0
    for line in sys.stdin:
        for step in range(step, step + int(line)):
            adapters.step(step)
            adapters.note(loss=model(torch.ones(2, 4)).square().mean())
        step += 1
        adapters.step(step)
        adapters.flush()
        print("done", flush=True)
"""


@pytest.fixture
def live(tmp_path):
    agent = Agent(tmp_path).start(CONFIG)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    trainer = agent.spawn([sys.executable, agent.script(TRAIN)], **pipes)

    def train(steps):
        print(steps, file=trainer.stdin, flush=True)
        assert "done\n" in iter(trainer.stdout.readline, "")

    train(4)
    yield agent, train, serve(agent)
    agent.close()


def test_from_the_first_steps_to_the_dump_and_the_report(live, page):
    agent, train, url = live
    page.goto(url)
    page.evaluate("window.neverReloaded = true")
    cells, readout = page.locator(".cells"), page.locator(".grid .readout")
    expect(page.locator("h1")).to_have_text("No fault found")
    expect(page.locator(".name")).to_have_text([TAG, "root", "head", "<root>"])
    cells.press("ArrowDown")
    cells.press("End")
    expect(readout).to_have_text("root, step 3: 2")

    train(4)
    expect(page.locator("h1")).to_have_text("NaN in root at step 6")
    expect(page.locator(".verdict")).to_contain_text("train.py:")
    expect(page.locator(".ticks")).to_contain_text("7")
    expect(cells).to_be_focused()
    page.keyboard.press("End")
    expect(readout).to_have_text("root, step 7: 2, and NaN")
    assert page.evaluate("window.neverReloaded")

    page.get_by_role("link", name="Heat map").click()
    page.get_by_label("Statistic").select_option("nonfinite")
    expect(page.get_by_role("heading", name="Share of NaN and inf")).to_be_visible()
    expect(page.locator(".ticks .pin.rule")).to_have_attribute("title", re.compile("step 6"))
    for key in ("ArrowDown", "End"):
        cells.press(key)
    expect(readout).to_have_text("root, step 7: 0.1, and NaN")
    cells.press("Enter")

    expect(page.get_by_role("heading", name="root output")).to_be_visible()
    page.locator(".plot").first.press("End")
    expect(page.locator(".chart .readout").first).to_have_text("step 7 · 2 and NaN")
    page.get_by_role("row", name="output").get_by_role("link").first.click()

    expect(page.locator(".facts")).to_contain_text("First non-finite[1, 3]")
    expect(page.locator(".plot canvas")).to_have_count(2)
    page.reload()
    for key in ("ArrowDown", "End", "ArrowLeft"):
        cells.press(key)
    expect(readout).to_have_text("[1, 3]: NaN")

    page.get_by_role("link", name="Probes").click()
    expect(page.get_by_role("row", name="everything")).to_contain_text("working")
    expect(page.get_by_role("row", name="blowup")).to_contain_text("fired")
    edited = agent.edit(CONFIG + EDIT)
    wait_for(lambda: train(1) or agent.status()["ranks"][0]["plan"] == edited, "the edit")
    train(2)
    expect(page.get_by_role("row", name="typo")).to_contain_text("matched nothing")
    page.get_by_role("link", name="Site").click()
    page.get_by_label("Site", exact=True).select_option(TAG)
    expect(page.get_by_role("heading", name=f"{TAG} output")).to_be_visible()
    expect(page.get_by_role("row", name="config edit")).to_contain_text(edited)
    expect(page.locator("pre")).to_have_text('added probe.typo: match = "roots"')
    expect(page.locator("img")).to_have_count(0)

    agent.cli("report", "-o", "report.html")
    requests = []
    page.goto("about:blank")
    page.on("request", lambda request: requests.append(request.url))
    page.goto(file := (agent.directory / "report.html").as_uri())
    expect(page.locator("h1")).to_have_text("NaN in root at step 6")
    expect(page.locator(".name").first).to_have_text(TAG)
    expect(page.locator("main")).to_contain_text("First non-finite[1, 3]")
    expect(page.get_by_role("row", name="typo")).to_contain_text("matched nothing")
    expect(page.locator(".plot canvas").first).to_be_visible()
    expect(page.locator("img, a")).to_have_count(0)
    assert requests == [file]

    agent.cli("report", "--no-dumps", "-o", "bare.html")
    assert '"slice"' in (agent.directory / "report.html").read_text()
    assert '"slice"' not in (agent.directory / "bare.html").read_text()


def test_typing_at_a_persons_speed_survives_a_live_run(live, page):
    agent, train, url = live

    def type_slowly(text):
        for key in text:
            page.keyboard.type(key, delay=120)
            train(2)  # a column pools two steps, so this always changes the picture

    train(200)
    page.goto(f"{url}#/heatmap")
    expect(page.locator("#state")).to_have_text("live")
    page.get_by_label("Sites").click()
    type_slowly("h*")
    page.keyboard.press("Tab")
    type_slowly("1")
    expect(page.locator(".name")).to_have_text(["head"])  # the answer to the first field
    type_slowly("90-")
    page.locator(".cells").evaluate("cells => cells.classList.add('stale')")
    type_slowly("2")
    expect(page.locator(".stale")).to_have_count(0)  # a refresh
    type_slowly("10")
    expect(page.get_by_label("Steps")).to_have_value("190-210")
    page.keyboard.press("Enter")
    expect(page.locator(".scope").first).to_have_text("run planted, sites h*, steps 190-210")
    expect(page.get_by_label("Steps")).to_be_focused()

    agent.stop()
    expect(page.locator("#state")).to_have_text("ended")
    page.get_by_role("link", name="Probes").click()
    everything = page.get_by_role("row", name="everything")
    expect(everything).to_contain_text(["working", 'match = "**"'])
    blowup = page.get_by_role("row", name="blowup")
    expect(blowup).to_contain_text([re.compile("fired"), re.compile("blowup[1-9]")])
