"""`unclipped_grad` under trainers that accumulate and clip."""

import numpy as np
import pytest

from tests.adapters.trainers.programs import HUGGING_FACE, LIGHTNING, load

PROBE = '[probe.p]\nmatch = "head"\ntensors = ["weight_grad", "unclipped_grad"]\nactions = "dump"'


def hugging_face(limit):
    options = {"eval_strategy": "no", "eval_on_start": False, "save_strategy": "no"}
    load(HUGGING_FACE)["make"](max_steps=1, max_grad_norm=limit, **options)[0].train()


def lightning(limit):
    make = load(LIGHTNING.replace("PACKAGE", "lightning.pytorch"))["make"]
    trainer, model, loaders = make(max_steps=1, gradient_clip_val=limit)
    trainer.fit(model, loaders[0])


@pytest.mark.parametrize("train", [hugging_face, lightning])
def test_it_is_the_gradient_of_the_same_run_without_clipping(watch, train):
    found = {}
    for limit in (0, 1e-3):
        watch(PROBE)
        train(limit)
        (unclipped, final) = watch.dumps("path = 'weight'")
        found[limit] = unclipped["value"], final["value"]
    np.testing.assert_array_equal(*found[0])
    np.testing.assert_array_equal(found[1e-3][0], found[0][1])
    assert np.linalg.norm(found[1e-3][1]) <= 1e-3 < np.linalg.norm(found[0][1])
