"""The public names only grow."""

import pytest

from tests.compatibility.promises import KINDS, promised


@pytest.mark.parametrize("kind", KINDS)
def test_nothing_has_gone_or_changed(kind):
    assert promised(kind)
    assert sorted(promised(kind).difference(KINDS[kind]())) == []


@pytest.mark.parametrize("kind", KINDS)
def test_what_is_new_is_recorded(kind):
    new = sorted(set(KINDS[kind]()) - promised(kind))
    assert new == [], "run `python -m tests.compatibility.promises`, and commit what it adds"
