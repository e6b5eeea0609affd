"""PEFT applies all of an adapter that was edited, at the strength that it had."""

import peft
import pytest
import torch

from tests.models.gguf.samples import load, save_model

ADAPTERS = {
    "q": {},
    "v": {"target_modules": ["v_proj"]},
    "first": {"layers_to_transform": [0]},
    "excluding": {"exclude_modules": r".*\.1\..*"},
    "dora": {"use_dora": True},
    "strong": {"lora_alpha": 32},
    "stabilised": {"use_rslora": True},
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    base = save_model(tmp_path_factory.mktemp("adapters") / "base")
    for name, settings in ADAPTERS.items():
        settings = {"r": 4, "target_modules": ["q_proj"], "init_lora_weights": False} | settings
        model = peft.get_peft_model(load(base), peft.LoraConfig(**settings))
        model.save_pretrained(base.with_name(name))
    return base.parent


def logits(root, adapter):
    with torch.no_grad():
        return peft.PeftModel.from_pretrained(load(root / "base"), adapter)(
            torch.arange(9)[None]
        ).logits


@pytest.mark.parametrize(
    ("first", "second", "remedy"),
    [
        ("first", "q", "layers_to_transform="),
        ("excluding", "q", "exclude_modules="),
        ("q", "dora", "use_dora=true"),
    ],
)
def test_factors_that_peft_would_skip_are_refused(
    first, second, remedy, root, ptree, refused, tmp_path
):
    ptree("convert", root / second, bare := tmp_path / "bare.safetensors")
    for n, job in enumerate(
        [
            ("merge", root / first, root / second, "--overwrite", "-o"),
            ("convert", "--to=safetensors", "--config-from", root / first, bare),
        ]
    ):
        out = tmp_path / str(n)
        assert "would not read" in refused("stale-config", out, *job, out)
        ptree(*job, out, "--config", remedy)
        assert logits(root, out).equal(logits(root, root / second))


def test_adapters_on_other_modules_do_not_lie_side_by_side(root, refused, tmp_path):
    out = tmp_path / "out"
    assert "v_proj" in refused("stale-config", out, "merge", root / "q", root / "v", "-o", out)


@pytest.mark.parametrize("other", ["strong", "stabilised"])
def test_factors_do_not_take_another_adapters_strength(other, root, refused, tmp_path):
    out = tmp_path / "out"
    refused("stale-config", out, "merge", root / "q", root / other, "--overwrite", "-o", out)


def test_an_adapter_must_get_its_names_back_after_a_stop(root, ptree, refused, tmp_path):
    ptree("convert", root / "q", stop := tmp_path / "stop.zarr", "--rename=base_model=b")
    convert = ("convert", stop, out := tmp_path / "out", "--to=safetensors")
    refused("stale-config", out, *convert)
    ptree(*convert, "--rename=b=base_model")
    assert logits(root, out).equal(logits(root, root / "q"))
