"""A short, seeded run of what `scripts/fuzz` does: only ptree's own errors may come out."""

import random

import pytest

from scripts.fuzzing.targets import TARGETS, Trial, mutated


@pytest.mark.parametrize("name", TARGETS)
def test_only_our_own_errors_come_out(name, tmp_path):
    trial, chance = Trial(name, tmp_path), random.Random(name)
    assert trial(trial.seed)
    passed = [trial(mutated(trial.seed, chance)) for _ in range(30)]
    assert not all(passed)
