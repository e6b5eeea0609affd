"""Convolutional models and detectors, judged by transformers."""

import copy

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.arithmetic.models import loaded, saved, trained, with_adapter

IMAGE = torch.linspace(-1, 1, 3 * 32 * 32).reshape(1, 3, 32, 32)
STAGES = {"embedding_size": 4, "hidden_sizes": [8, 8], "depths": [1, 1]}


def logits(model):
    return model.eval()(IMAGE).logits


@pytest.fixture
def detr():
    torch.manual_seed(0)
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 8}
    sizes = {f"{part}_{key}": n for part in ("encoder", "decoder") for key, n in sizes.items()}
    backbone = transformers.ResNetConfig(**STAGES)
    config = transformers.DetrConfig(backbone_config=backbone, d_model=32, num_queries=3, **sizes)
    return transformers.DetrForObjectDetection(config)


@pytest.mark.parametrize(
    ("options", "variance"),
    [(["task"], 0.2), (["dare"], 0.2), (["dare-ties"], 0.2), (["task", "--weights=.25,-9"], 0.8)],
)
def test_a_batch_norms_variance_stays_among_those_of_the_inputs(ptree, tmp_path, options, variance):
    base = transformers.ResNetForImageClassification(transformers.ResNetConfig(**STAGES))
    tuned = copy.deepcopy(base)
    tuned.resnet.embedder.embedder.normalization.running_var.fill_(0.2)
    old, a, b = (saved(tmp_path / n, x) for n, x in {"old": base, "a": tuned, "b": tuned}.items())
    said = ptree("merge", a, b, "--base", old, "--method", *options, "-o", tmp_path / "out")
    merged = loaded(type(base), tmp_path / "out")
    found = merged.resnet.embedder.embedder.normalization.running_var
    torch.testing.assert_close(found, torch.full((4,), variance))
    assert logits(merged).isfinite().all() and not said.err


def test_a_cast_does_not_name_the_counters_of_batches(ptree, tmp_path):
    model = transformers.ResNetModel(transformers.ResNetConfig(**STAGES))
    source = saved(tmp_path / "in", model)
    assert not ptree("convert", source, tmp_path / "out", "--to=safetensors", "--cast=f16").err


def test_an_adapter_folds_into_a_detector(ptree, detr, tmp_path):
    adapter = trained(detr, tmp_path / "adapter", target_modules=["o_proj", "fc1"])
    ptree("merge", saved(tmp_path / "in", detr), "--lora", adapter, "-o", tmp_path / "out")
    wanted = logits(with_adapter(detr, adapter))
    torch.testing.assert_close(logits(loaded(type(detr), tmp_path / "out")), wanted)


def test_layers_that_are_dropped_take_their_part_of_an_adapter_along(ptree, detr, tmp_path):
    adapter = trained(detr, tmp_path / "adapter", target_modules=["q_proj", "v_proj"])
    options = "--lora", adapter, "--drop", "model.decoder.layers.1", "-o", tmp_path / "out"
    ptree("merge", saved(tmp_path / "in", detr), *options)
    wanted = with_adapter(detr, adapter).merge_and_unload()
    del wanted.model.decoder.layers[1]
    torch.testing.assert_close(logits(loaded(type(detr), tmp_path / "out")), logits(wanted))


def test_heads_with_numbered_parts_are_not_quantised(ptree, detr, tmp_path):
    ptree("convert", saved(tmp_path / "in", detr), tmp_path / "out", "--quantize=int8")
    stored = load_file(tmp_path / "out/model.safetensors")
    assert stored["model.decoder.layers.0.fc1.weight"].dtype == torch.int8
    assert stored["bbox_predictor.layers.0.weight"].dtype == torch.float32


@pytest.mark.parametrize("method", ["task", "ties", "dare"])
@pytest.mark.parametrize("norms", [torch.nn.utils, torch.nn.utils.parametrizations])
def test_a_spectral_norm_still_bounds_a_merged_layer(ptree, tmp_path, norms, method):
    torch.manual_seed(0)
    layer, x = norms.spectral_norm(torch.nn.Linear(16, 16)), torch.ones(1, 16)
    for name in ("base", "a", "b"):
        torch.save(layer.state_dict(), tmp_path / f"{name}.pt")
        for weight in layer.parameters():
            weight.data += 0.01 * torch.randn_like(weight)
        for _ in range(200):
            layer(x)
    inputs = tmp_path / "a.pt", tmp_path / "b.pt", "--base", tmp_path / "base.pt"
    ptree("merge", *inputs, "--method", method, "-o", tmp_path / "out.pt")
    layer.load_state_dict(torch.load(tmp_path / "out.pt"))
    layer.eval()(x)
    assert torch.linalg.matrix_norm(layer.weight, 2).item() == pytest.approx(1, abs=0.03)
