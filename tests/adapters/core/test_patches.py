"""The patcher."""

from types import SimpleNamespace

import pytest

from debug_agent.adapters.core.base.patches import Patches


def doubled(original, x):
    return 2 * original(x)


def test_undoing_spares_a_wrapper_that_someone_put_on_top():
    owner, patches = SimpleNamespace(f=abs, g=abs), Patches()
    patches.wrap(owner, "f", doubled)
    patches.wrap(owner, "g", doubled)
    owner.g = lambda x, ours=owner.g: ours(x) + 1
    assert (owner.f(-3), owner.g(-3)) == (6, 7)
    patches.undo()
    assert (owner.f, owner.g(-3)) == (abs, 4)


def test_a_missing_function_leaves_nothing_patched():
    owner, patches = SimpleNamespace(f=abs), Patches()
    with pytest.raises(ImportError, match="has no gone"), patches.all_or_nothing():
        patches.wrap(owner, "f", doubled)
        patches.wrap(owner, "gone", doubled)
    assert owner.f is abs


def test_a_changed_signature_is_reported_and_the_programs_own_error_is_raised():
    owner, problems = SimpleNamespace(f=lambda x, scale=1: x * scale), []
    Patches(problems.append).wrap(owner, "f", doubled)
    assert owner.f(3, scale=5) == 15
    with pytest.raises(TypeError, match="NoneType"):
        owner.f(None)
    assert ["incompatible" in problem for problem in problems] == [True]
