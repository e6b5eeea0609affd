"""Folding the adapter that a Trainer has left in its output folder."""

import peft
import pytest

from tests.arithmetic.models import llama


@pytest.fixture
def fold(ptree, tmp_path):
    (model := llama()).save_pretrained(tmp_path / "base")
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"]))
    for name in ("run", "run/checkpoint-1", "copy"):
        tuned.save_pretrained(tmp_path / name)
    return lambda *options, **how: ptree(
        "merge", tmp_path / "base", "--lora", tmp_path / "run", *options, **how
    )


def test_the_adapters_earlier_steps_are_no_loss(fold, tmp_path):
    assert "checkpoint-1" not in fold("-o", tmp_path / "out").err


@pytest.mark.remedy("adapter-beside")
def test_a_model_that_is_written_beside_an_adapter_would_get_it_twice(fold, tmp_path):
    assert "[adapter-beside]" in fold("-o", tmp_path / "copy", "--force", status=2).err
    fold("-o", tmp_path / "out")
    assert "holds an adapter" not in fold("-o", tmp_path / "out", "--force").err
