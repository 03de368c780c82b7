"""A trainer's save never mixes steps, whoever fails and whoever tries again."""

import contextlib
import os
import resource
import shutil
import sys

import mapc
import numpy
import pytest
from support import ROOT, run, weights

CONFIG = dict(
    model_type="llama", hidden_size=8, num_hidden_layers=2, num_attention_heads=2, intermediate_size=8, vocab_size=8
)


@pytest.fixture
def plan():
    return mapc.compile("megatron.llama", CONFIG, pp=2)


def stage(plan, pp, step):
    return {name: numpy.full(shape, step, "f4") for name, shape in plan.shapes({"pp": pp}).items()}


def save(plan, path, pp, step, **options):
    plan.save(stage(plan, pp, step), path, rank={"pp": pp}, **options)


def steps_in(plan, path):
    stages = [stage(plan, pp, -1) for pp in range(2)]
    for pp, tensors in enumerate(stages):
        plan.load(tensors, path, rank={"pp": pp})
    return {tensor.flat[0] for tensors in stages for tensor in tensors.values()}


@contextlib.contextmanager
def failing_storage():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(mapc.StorageError):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("save_id", [None, "same"])
@pytest.mark.parametrize("repeaters", [[], [1], [0, 1], [1, 0]])
def test_ranks_stay_in_step_after_one_has_failed(plan, out, repeaters, save_id):
    save(plan, out, 0, 1, save_id=save_id)
    with failing_storage():
        save(plan, out, 1, 1, save_id=save_id)
    for pp in repeaters:
        save(plan, out, pp, 1, save_id=save_id)
    if repeaters:
        assert steps_in(plan, out) == {1}
    for pp in (1, 0):
        save(plan, out, pp, 2, save_id=save_id)
    plan.finish(out, timeout=0, save_id=save_id)
    assert {tensor.flatten()[0].item() for tensor in weights(out).values()} == {2}


def test_a_stage_that_does_not_change_is_saved_at_every_step(plan, out):
    for step in (1, 2, 3):
        save(plan, out, 0, 0)
        save(plan, out, 1, step)
    plan.finish(out, timeout=0)
    assert steps_in(plan, out) == {0, 3}


def test_a_frozen_stage_ahead_of_a_slow_one_is_not_taken_to_repeat(plan, out):
    for pp in (0, 1):
        for step in (1, 2, 3):
            save(plan, out, pp, step * pp)
    plan.finish(out, timeout=0)
    assert steps_in(plan, out) == {0, 3}


def test_a_retry_joins_its_own_step_when_another_rank_has_gone_on(plan, out):
    save(plan, out, 0, 1)
    with failing_storage():
        save(plan, out, 1, 1)
    for pp, step in ((0, 2), (1, 1), (1, 2)):
        save(plan, out, pp, step)
    assert steps_in(plan, out) == {2}


@pytest.mark.parametrize("fails", [0, 1])
def test_a_change_of_one_value_makes_a_new_save(plan, out, fails):
    def save_step(pp, step):
        tensors = stage(plan, pp, 0)
        next(iter(tensors.values())).flat[0] = step
        plan.save(tensors, out, rank={"pp": pp})

    save_step(0, 1)
    with failing_storage():
        save_step(1, 1)
    if not fails:
        save_step(1, 1)
    for pp in (0, 1):
        save_step(pp, 2)
    assert steps_in(plan, out) == {0, 2}


def test_a_frozen_stage_is_told_if_its_call_is_taken_for_a_repeat(plan, tmp_path):
    for path in (tmp_path / "soon", tmp_path / "late"):
        save(plan, path, 0, 0)
        with failing_storage():
            save(plan, path, 1, 1)
        save(plan, path, 1, 1)
    with pytest.warns(mapc.MapcWarning, match="save_id"):
        save(plan, tmp_path / "soon", 0, 0)
    next(path.glob("mapc-parts/*/again-0")).write_text("repeat 1000000000")
    save(plan, path, 0, 0)
    save(plan, path, 1, 2)
    plan.finish(path, timeout=0)
    assert steps_in(plan, path) == {0, 2}


def test_the_parts_of_a_crashed_save_do_not_hide_the_model(plan, out):
    for pp in range(2):
        save(plan, out, pp, 100, save_id=100)
    plan.finish(out, save_id=100)
    save(plan, out, 0, 200, save_id=200)
    with pytest.warns(mapc.MapcWarning, match="no part from"):
        assert steps_in(plan, out) == {100}


def test_neither_whole_parts_nor_a_newer_model_win_without_a_word(plan, tmp_path, out):
    for path, step in ((out, 1), (tmp_path / "new", 2)):
        for pp in range(2):
            save(plan, path, pp, step)
    plan.finish(tmp_path / "new")
    model = shutil.copy(tmp_path / "new/model.safetensors", out)
    os.utime(model, (4e9, 4e9))
    with pytest.raises(mapc.UsageError, match="model.safetensors"):
        steps_in(plan, out)
    os.utime(model, (1e9, 1e9))
    assert steps_in(plan, out) == {1}


def test_megatrons_outstanding_gather_is_refused_and_its_cure_works(out):
    run(sys.executable, ROOT / "tests/interop/overlap_in_megatron.py", out)
