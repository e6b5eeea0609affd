"""Whisper's generation config names layers of its decoder."""

import pytest
import transformers

from tests.arithmetic.models import loaded, saved

RENUMBER = "model.decoder.layers.{1..2}=model.decoder.layers.{0..1}"


@pytest.mark.parametrize(
    ("edits", "heads"),
    [
        (["--drop", "model.decoder.layers.2"], [[1, 0]]),
        (["--drop", "model.decoder.layers.{1,2}"], None),
        (["--drop", "model.encoder.layers.2"], [[1, 0], [2, 1]]),
        (
            ["--drop", "**.decoder.layers.0", "--rename", RENUMBER],
            [[0, 0], [1, 1]],
        ),
    ],
)
def test_alignment_heads_follow_the_layers(ptree, tmp_path, edits, heads):
    sizes = {"layers": 3, "attention_heads": 2, "ffn_dim": 8}
    sizes = {f"{part}_{key}": n for part in ("encoder", "decoder") for key, n in sizes.items()}
    model = transformers.WhisperForConditionalGeneration(
        transformers.WhisperConfig(d_model=8, **sizes)
    )
    generation = transformers.GenerationConfig(alignment_heads=[[1, 0], [2, 1]])
    source, out = saved(tmp_path / "in", model, generation), tmp_path / "out"
    ptree("convert", source, out, "--to", "safetensors", *edits)
    assert getattr(loaded(type(model), out).generation_config, "alignment_heads", None) == heads
