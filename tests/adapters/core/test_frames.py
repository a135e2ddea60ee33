"""Which frames of a stack are the user's."""

import sys
import types

import pytest

from debug_agent.adapters.sdk import Library


def call_from(filename, function):
    """Calls `function` from line 1 of a file with that name."""
    return eval(compile("function()", filename, "eval"), {"function": function})


@pytest.mark.parametrize(
    "filename",
    [
        "/elsewhere/site-packages/frame_work/nn.py",
        "/usr/lib/python3.12/contextlib.py",
        "<eval_with_key>.3",
        "<frozen importlib._bootstrap>",
    ],
)
def test_a_framework_and_the_glue_around_it_are_skipped(filename):
    line = call_from(filename, Library("frame_work").user_line)
    assert line.startswith(f"{__file__}:")


def test_other_installed_packages_are_skipped_only_on_request():
    other = "/env/site-packages/accelerate/backward.py"
    assert call_from(other, Library("frame_work").user_line) == f"{other}:1"
    assert call_from(other, Library("frame_work", installed=True).user_line).startswith(__file__)


def test_a_package_in_a_checkout_may_be_imported_after_the_library_was_made(monkeypatch):
    library, package = Library("frame_work"), types.ModuleType("frame_work")
    package.__path__ = ["/checkout/frame_work"]
    monkeypatch.setitem(sys.modules, "frame_work", package)
    assert library.holds("/checkout/frame_work/nn.py")
    assert not library.holds("/checkout/frame_work_examples/train.py")
    assert not library.holds("/home/ada/checkout/frame_work/train.py")


def test_library_frames_between_the_users_are_folded():
    def inner():
        return Library("frame_work").frames(limit=3)

    first, folded, outer = call_from("/env/site-packages/frame_work/nn.py", inner)
    assert first.endswith(" in inner")
    assert folded == "(1 library frames)"
    assert outer.endswith(" in call_from")
