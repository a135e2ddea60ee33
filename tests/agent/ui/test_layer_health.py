"""The Layer health view and the Site view's histograms in Chromium, and the example's run."""

import re
import sys

import numpy as np
from playwright.sync_api import expect

from debug_agent.agent import presets
from debug_agent.agent.analysis.health import health
from debug_agent.agent.ui.report import report
from debug_agent.agent.ui.views import layers
from tests.agent.ui.browser import serve
from tests.agent.ui.stores import counted, event, measured
from tests.harness import ROOT

MARKUP = "<b id=x>&amp;</b>"
BOTH_RUNS = """
    import runpy, sys
    from debug_agent import adapters

    example = sys.argv[1]
    for run, flags in ("healthy", ["--healthy"]), ("collapsing", []):
        adapters.attach(run=run, required=True)
        sys.argv = [example, *flags]
        runpy.run_path(example, run_name="__main__")
        adapters.detach()
"""


def logits(steps, sites=("calm", MARKUP)):
    return [
        measured(site, n, [n if site == MARKUP else 1], tensor="attention_logits")
        for n in steps
        for site in sites
    ]


def test_the_page_and_the_report_say_all_that_the_command_says(made, server, page, visit, tmp_path):
    made.add("events", [event("config", "applied")])
    visit("layers")
    expect(page.locator(".empty")).to_contain_text("[probe.health]")
    made.add("stats", logits(range(400)))
    found = health(made.open(), "a")
    said = [found.headline(), *found.findings()]
    said += [*found.about.values(), *found.missing.values(), "A cell is the largest of 2 steps"]
    assert len(said) == 9
    (file := tmp_path / "report.html").write_text(report(server.runs.open(None)))
    for url in (file.as_uri(), f"{server.url}#/layers"):
        page.goto(url)
        for line in said:
            expect(page.locator("main")).to_contain_text(line)
        expect(page.get_by_role("row", name=MARKUP)).to_contain_text("399*")
        assert page.locator("b").count() == 0
    page.get_by_label("Steps").fill("0-40")
    page.keyboard.press("Enter")
    expect(page.locator("hgroup")).to_have_text(re.compile("None of 2 .* run a, steps 0-40"))
    page.get_by_role("link", name="40", exact=True).click()
    expect(page.locator("h2").first).to_have_text(f"{MARKUP} attention_logits run a, steps 0-40")
    visit("layers?match=clam")
    expect(page.locator(".empty")).to_contain_text("The nearest that matches: calm")


def test_a_refresh_that_reorders_the_layers_keeps_the_cursor_and_typing(made, page, visit):
    made.add("stats", logits(range(1)))
    visit("layers")
    expect(page.locator(".name")).to_have_text(["calm", MARKUP])
    page.locator(".cells").press("Home")
    page.get_by_label("Sites").press_sequentially("ca", delay=120)
    made.add("stats", logits(range(1, 60)))
    expect(page.locator(".name")).to_have_text([MARKUP, "calm"])
    page.keyboard.type("lm", delay=120)
    expect(page.get_by_label("Sites")).to_have_value("calm")
    expect(page.locator(".grid .readout")).to_have_text("calm, step 0: 1")


def test_layers_that_are_left_out_are_counted_and_outliers_kept(made, page, visit, monkeypatch):
    monkeypatch.setattr(layers, "MOST_LAYERS", 3)
    monkeypatch.setattr(layers, "MOST_ROWS", 2)
    made.add("stats", logits(range(58, 60), [*"abcd", MARKUP]))
    visit("layers")
    expect(page.locator(".name")).to_have_text([MARKUP, "a"])
    for text in ("2 of 5 layers.", "3 of 5 layers, outliers first."):
        expect(page.locator("#view")).to_contain_text(text)


def test_a_site_shows_its_histograms_over_time_with_replicas_counted_once(made, page, visit):
    def shard(offset, replica):
        return {"device": "cpu", "offset": [offset], "global_shape": [4], "replica": replica}

    made.add("stats", [measured("x", 0, [1], path=path) for path in ("choices", "values")])
    pieces = [([-3, 0], shard(0, 0)), ([-3, 0], shard(0, 1)), ([1.5, 2.0**-12], shard(2, 0))]
    rows = [counted("x", 0, np.array(v, "f4"), path="values", shard=s) for v, s in pieces]
    rows += [counted("x", n, np.array([0, 0, 0, 2 * n]), path="choices") for n in range(2)]
    made.add("histograms", rows)
    visit("site")
    choices, values = (page.locator(".grid").nth(n) for n in range(2))
    expect(choices.locator(".labels > div")).to_have_text(["2", "1", "0"])
    choices.locator(".cells").press("End")
    expect(choices.locator(".readout")).to_have_text("2, step 1: 25%")
    for key in ("PageDown",) * 4:
        values.locator(".cells").press(key)
    expect(values.locator(".readout")).to_have_text("-4 to -2, step 0: 25%")
    expect(page.get_by_role("row", name="e4m3").get_by_role("cell")).to_have_text(
        ["e4m3", "33.3%", "0%", "0%"]
    )


def test_the_example_shows_its_trouble_well_before_its_loss_does(agent, page):
    agent.start(presets.config(["health"]))
    agent.execute([sys.executable, agent.script(BOTH_RUNS), ROOT / "examples/moe_health.py"])

    def first_step_of_worse_loss(run):
        """From which the median of 20 losses is a quarter above its best so far."""
        losses = agent.values("SELECT number FROM notes WHERE key = 'loss' ORDER BY step", run=run)
        level = np.median(np.lib.stride_tricks.sliding_window_view(losses, 20), axis=1)
        worse = np.flatnonzero(level > 1.25 * np.minimum.accumulate(level))
        return worse[0] + 10 if len(worse) else None

    assert first_step_of_worse_loss("healthy") is None
    early = f"0-{first_step_of_worse_loss('collapsing') - 40}"
    lines = agent.cli("health", "--run", "collapsing", "--steps", early).stdout.splitlines()
    findings = [line.strip() for line in lines[1 : lines.index("")]]
    for symptom in ("mlp.gate: expert_imbalance is", "self_attn: attention_logit is"):
        assert any(symptom in finding for finding in findings), findings
    healthy = agent.json("health", "--run", "healthy")
    assert not {o["figure"] for o in healthy["outliers"]} & {"expert_imbalance", "attention_logit"}
    assert healthy["missing"] == {}
    assert "even over the 8 experts." in healthy["figures"]["expert_imbalance"]

    page.goto(f"{serve(agent)}#/layers?run=collapsing&steps={early}")
    expect(page.locator(".verdict .message")).to_have_text(findings)
    expect(page.locator(".plot canvas")).to_have_count(7)  # the loss, and each figure
    page.get_by_role("row", name="layers.0.mlp.gate").get_by_role("link").last.click()
    expect(page.get_by_role("heading", name="output[2], int64")).to_be_visible()
    page.goto(f"{page.url.partition('#')[0]}#/layers?run=healthy")
    expect(page.locator("hgroup")).to_contain_text("steps 0-320 run healthy")
    expect(page.locator(".verdict")).not_to_contain_text(re.compile("imbalance|logit"))
