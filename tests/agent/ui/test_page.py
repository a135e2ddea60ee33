"""Chromium on stores that are written for the case."""

import numpy as np
import pytest
from playwright.sync_api import expect

from debug_agent.agent.ui.report import report
from tests.agent.ui.stores import event, measured

MARKUP = "<b id=x>&amp;</b></script>"


@pytest.fixture
def visit(page, server):
    return lambda fragment="": page.goto(f"{server.url}#/{fragment}")


def ramp(made, run="a", bend=lambda site, step: 1):
    rows = [measured(s, n, [0, (n + 1) * bend(s, n)]) for n in range(20) for s in ("up", "down")]
    made.add("stats", rows, run)


def pixel(page, column, columns):
    """In the first of two rows, and off the cell's sign."""
    script = """(canvas, share) => [...canvas.getContext("2d").getImageData(
        canvas.width * share, canvas.height / 4, 1, 1).data].slice(0, 3)"""
    return page.locator(".cells canvas").evaluate(script, (column + 0.1) / columns)


def test_each_view_says_what_to_do_without_data(made, page, visit):
    visit()
    expect(page.locator(".empty")).to_contain_text("debug-agent run --config")
    made.add("events", [event("config", "applied")])
    expect(page.locator(".empty")).to_contain_text("[probe.everything]")
    advice = {
        "Dumps": "[rule.blowup]",
        "Heat map": "[probe.everything]",
        "Graphs": "[explain]",
        "Site": "[probe.everything]",
        "Compare": "Only one run",
        "Probes": "No agent is running",
    }
    for title, text in advice.items():
        page.get_by_role("link", name=title).press("Enter")
        expect(page.locator(".empty")).to_contain_text(text)
        expect(page.locator("nav [aria-current]")).to_be_focused()


def test_zooming_changes_the_url_and_back_undoes_it(made, page, visit):
    ramp(made)
    visit("heatmap")
    for key in ("ArrowRight", "Shift+ArrowRight", "Shift+ArrowRight", "Enter"):
        page.locator(".cells").press(key)
    expect(page.locator(".ticks span")).to_have_text(["1", "2", "3"])
    assert page.url.endswith("#/heatmap?steps=1-3")
    page.go_back()
    expect(page.locator(".ticks span")).to_have_count(20)
    box = page.locator(".cells").bounding_box()
    ends = [{"x": box["width"] * (column + 0.5) / 20, "y": 5} for column in (12, 10)]
    cells = page.locator(".cells")
    cells.drag_to(cells, source_position=ends[0], target_position=ends[1])
    expect(page.get_by_label("Steps")).to_have_value("10-12")

    visit("site")
    over = page.locator(".u-over").first
    expect(over).to_be_visible()
    ends = [{"x": over.bounding_box()["width"] * (n + 0.5) / 20, "y": 50} for n in (5, 15)]
    over.drag_to(over, source_position=ends[0], target_position=ends[1])
    expect(page.get_by_label("Steps")).to_have_value("5-15")


def test_a_mistake_in_a_field_can_be_corrected(made, page, visit):
    ramp(made)
    visit("heatmap")
    for text, expected in (("9-2", "bad steps"), ("99", "Widen or clear"), ("7", "down")):
        page.get_by_label("Steps").fill(text)
        page.keyboard.press("Enter")
        expect(page.locator("#view")).to_contain_text(expected)
    page.get_by_role("button", name="Clear steps").click()
    expect(page.locator(".ticks span")).to_have_count(20)


def test_larger_values_stand_out_in_both_themes_and_nan_is_off_the_scale(made, page, visit):
    ramp(made, bend=lambda site, step: np.nan if step == 19 else 1)
    visit("heatmap")
    for theme, sign in (("light", -1), ("dark", 1)):
        page.get_by_label("Theme").select_option(theme)
        page.wait_for_function("() => document.querySelector('.ticks span')")
        *finite, nan = [pixel(page, column, 20) for column in (0, 3, 9, 18, 19)]
        assert (sign * np.diff(np.sum(finite, axis=1)) > 0).all()
        assert all(blue > red for red, _, blue in finite) and nan[0] > 2 * nan[2]


def test_two_runs_side_by_side(made, page, visit):
    ramp(made, MARKUP)
    ramp(made, "b", lambda site, step: 3 if (site, step >= 5) == ("down", True) else 1)
    visit("compare")
    expect(page.locator("h1")).to_have_text("First difference in down at step 5")
    expect(page.locator(".pair .cells")).to_have_count(2)
    page.locator(".plot").first.press("End")
    expected = f"step 19 · b, rank 0: 60 · {MARKUP}, rank 0: 20"
    expect(page.locator(".chart .readout").first).to_have_text(expected)
    page.locator(".cells").first.press("Enter")
    expect(page.get_by_role("heading", name="up output")).to_be_visible()


def test_messages_stay_text_on_the_page_and_in_a_report(made, server, page, visit, tmp_path):
    made.add("events", [event("compilation", MARKUP, MARKUP, frames=MARKUP, count=3)], MARKUP)
    (file := tmp_path / "report.html").write_text(report(server.runs.open(None)))
    for url in (f"{server.url}#/graphs", file.as_uri()):
        page.goto(url)
        expect(page.get_by_role("heading", name="3 compilations")).to_be_visible()
        expect(page.locator("details > *")).to_have_text([f"{MARKUP} {MARKUP}", MARKUP, MARKUP])
        assert MARKUP in page.title() and page.locator("b").count() == 0


@pytest.mark.parametrize(
    "values", [[0.0], [1e-320, 1e308], [-1e308, 0, 1e308], [np.nan], [1e20, 1e20 + 2e4], [-5, -5e9]]
)
def test_extreme_values_can_be_drawn(made, page, visit, values):
    with np.errstate(all="ignore"):
        made.add("stats", [measured("x", n, [value]) for n, value in enumerate(values)])
    dump = made.dump(np.array(values))
    for fragment in ("site", "site?scale=log", "site?scale=linear", f"dumps?id={dump}"):
        visit(fragment)
        page.reload()
        expect(page.locator("canvas").last).to_be_visible()
        page.locator("[role=application]").first.press("End")
        expect(page.locator(".readout").first).not_to_be_empty()


def test_a_slice_is_chosen_as_in_numpy(made, page, visit):
    visit(f"dumps?id={made.dump(np.arange(24).reshape(2, 3, 4))}")
    page.get_by_label("Slice", exact=True).fill(":, 2, 1:")
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="Slice [:, 2, 1:]")).to_be_visible()
    page.locator(".cells").press("ArrowDown")
    expect(page.locator(".grid .readout")).to_have_text("[1, 2, 1]: 21")


def test_it_says_when_the_server_is_gone(made, server, page, visit):
    ramp(made)
    visit()
    expect(page.locator(".cells")).to_be_visible()
    server.shutdown()
    server.server_close()
    expect(page.get_by_role("alert")).to_contain_text("start it again")
    expect(page.locator(".cells")).to_be_visible()
