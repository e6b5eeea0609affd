"""Adapters merged as adapters, and merged model folders, as PEFT and transformers load them."""

import peft
import pytest
import torch
from safetensors.torch import load_file

from tests.arithmetic.models import gpt2, llama, loaded
from tests.arithmetic.test_lora import trained, with_adapter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

UNLIKE = [
    {"r": 2, "lora_alpha": 5, "target_modules": ["q_proj", "up_proj"], "layers_to_transform": [1]},
    {"r": 3, "use_rslora": True, "target_modules": ["q_proj", "embed_tokens"]},
    {"target_modules": "all-linear", "rank_pattern": {"v_proj": 1}, "alpha_pattern": {"q_proj": 9}},
]
HEAD = {"modules_to_save": ["lm_head"], "bias": "all"}


def changes(base, folder):
    before, after = base.state_dict(), with_adapter(base, folder).merge_and_unload().state_dict()
    return {name: after[name] - before[name] for name in before}


def assert_does(base, out, folders, shares):
    parts = [changes(base, folder) for folder in folders]
    wanted = {
        k: sum(x[k] * share for x, share in zip(parts, shares, strict=True)) for k in parts[0]
    }
    torch.testing.assert_close(changes(base, out), wanted, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("make", "kinds", "options", "shares"),
    [
        (llama, UNLIKE, "--average", [1 / 3] * 3),
        (llama, UNLIKE, "--method task --weights 1,-0.5,2", [1, -0.5, 2]),
        (llama, UNLIKE, "--average --weights 0,1,3", [0, 0.25, 0.75]),
        (llama, UNLIKE[:2], "--method task --weights 1.5 --base", [-0.5, 1.5]),
        (gpt2, [{"target_modules": [x]} for x in ("c_attn", "c_proj")], "--average", [0.5, 0.5]),
        (
            lambda: llama(attention_bias=True),
            [HEAD, HEAD | {"target_modules": ["k_proj"]}],
            "--average --weights 1,3",
            [0.25, 0.75],
        ),
    ],
)
def test_the_joined_adapter_does_the_weighted_sum(ptree, tmp_path, make, kinds, options, shares):
    base = make()
    folders = [trained(base, tmp_path / f"lora{n}", n, **kind) for n, kind in enumerate(kinds)]
    assert "warning" not in ptree("merge", *options.split(), *folders, "-o", tmp_path / "out").err
    assert_does(base, tmp_path / "out", folders, shares)


def test_adapters_in_bfloat16_are_joined_with_no_rounding(ptree, tmp_path):
    base, folders = llama(), [tmp_path / "a", tmp_path / "b"]
    for n, folder in enumerate(folders):
        ptree(
            "convert",
            trained(base, tmp_path / "wide", n),
            folder,
            "--to",
            "safetensors",
            "--cast",
            "bf16",
        )
    ptree("merge", *folders, "--average", "--weights", "1,2", "-o", tmp_path / "out")
    assert_does(base, tmp_path / "out", folders, [1 / 3, 2 / 3])


@pytest.mark.remedy("lora-factors")
@pytest.mark.parametrize(
    ("kinds", "how", "cause"),
    [
        ([{}, {}], "--method slerp", "not by slerp"),
        ([{}, {}], "--method ties", "not by ties"),
        ([{}, {"use_dora": True}], "--average", "use_dora"),
        ([{}, {"modules_to_save": ["lm_head"]}], "--average", "lm_head"),
        ([{"modules_to_save": ["lm_head"]}] * 2, "--method task", "lm_head"),
    ],
)
def test_what_cannot_be_joined_is_folded_first(ptree, refused, tmp_path, kinds, how, cause):
    base, out = llama(), tmp_path / "out"
    base.save_pretrained(tmp_path / "base")
    folders = [trained(base, tmp_path / f"lora{n}", n, **kind) for n, kind in enumerate(kinds)]
    message = refused("lora-factors", out, "merge", *folders, *how.split(), "-o", out)
    assert cause in message and "--lora" in message
    for folder in folders:
        ptree("merge", tmp_path / "base", "--lora", folder, "-o", f"{folder}-model")
    ptree("merge", *[f"{folder}-model" for folder in folders], "--average", "-o", out)
    a, b = (changes(base, folder) for folder in folders)
    wanted = {name: x + (a[name] + b[name]) / 2 for name, x in base.state_dict().items()}
    torch.testing.assert_close(load_file(out / "model.safetensors"), wanted)


@pytest.mark.parametrize("format", ["safetensors", "torch"])
def test_model_folders_merge_into_a_model_folder(ptree, tmp_path, monkeypatch, format):
    model = llama()
    model.save_pretrained(tmp_path / "saved")
    monkeypatch.chdir(tmp_path)
    ptree("convert", "saved", "a", "--to", format)
    assert "warning" not in ptree("merge", "a", "a", "--average").err
    torch.testing.assert_close(loaded(model, tmp_path / "merged").state_dict(), model.state_dict())


def test_other_products_than_loras_are_not_averaged_apart(refused, tmp_path):
    config, out = peft.LoHaConfig(target_modules=["q_proj"]), tmp_path / "out"
    peft.get_peft_model(llama(), config).save_pretrained(loha := tmp_path / "loha")
    assert "LOHA" in refused("lora-factors", out, "merge", loha, loha, "--average", "-o", out)
