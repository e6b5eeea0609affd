"""Folding adapters, against PEFT's merge_and_unload."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import ptreecli as pt
from tests.arithmetic.models import TOKENS, gpt2, llama, loaded, trained, with_adapter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def tied():
    return llama(tie_word_embeddings=True)


def biased():
    return llama(attention_bias=True)


def resnet():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])
    return transformers.ResNetForImageClassification(config).eval()


def assert_close(ours, theirs):
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=5e-7, atol=5e-8)


DORA = {"use_dora": True}
CASES = {
    "all linear layers": (llama, {"target_modules": "all-linear"}),
    "rsLoRA": (llama, {"use_rslora": True}),
    "patterns": (
        llama,
        {
            "target_modules": ["q_proj", "v_proj", "up_proj"],
            "rank_pattern": {"^model.layers.1.self_attn.q_proj": 2, "up_proj": 3},
            "alpha_pattern": {r"layers\.0\..*v_proj": 20, "proj": 99},
        },
    ),
    "fan_in_fan_out": (gpt2, {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    "embeddings": (llama, {"target_modules": ["embed_tokens", "lm_head"]}),
    "convolutions": (resnet, {"target_modules": ["convolution"]}),
    "modules_to_save": (llama, {"modules_to_save": ["lm_head", "norm"]}),
    "trained biases": (biased, {"bias": "all"}),
    "a bias of B": (biased, {"lora_bias": True}),
    "DoRA": (llama, {"target_modules": ["q_proj", "down_proj", "embed_tokens"], **DORA}),
    "DoRA with fan_in_fan_out": (gpt2, {"target_modules": ["c_fc", "c_proj"], **DORA}),
    "DoRA of convolutions": (resnet, {"target_modules": ["convolution"], **DORA}),
    "tied": (tied, {}),
    "tied, head saved": (tied, {"modules_to_save": ["lm_head"]}),
    "tied, embedding saved": (tied, {"modules_to_save": ["embed_tokens"]}),
    "tied, both saved": (tied, {"modules_to_save": ["embed_tokens", "lm_head"]}),
    "kept tied": (tied, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
}


@pytest.mark.parametrize("case", CASES)
def test_the_folded_model_loads_and_equals_pefts(ptree, tmp_path, case):
    make, options = CASES[case]
    base = make()
    base.save_pretrained(tmp_path / "base")
    adapter = trained(base, tmp_path / "adapter", **options)
    ptree(
        "merge",
        tmp_path / "base",
        "--lora",
        adapter,
        "-o",
        tmp_path / "out",
        "--max-memory",
        "16KiB",
    )
    ours, theirs = (
        loaded(type(base), tmp_path / "out"),
        with_adapter(base, adapter).merge_and_unload(),
    )
    assert_close(ours, theirs)
    assert getattr(ours.config, "tie_word_embeddings", None) == getattr(
        theirs.config, "tie_word_embeddings", None
    )
    assert not (tmp_path / "out" / "adapter_config.json").exists()


def test_an_adapter_that_is_tied_itself_counts_once(ptree, tmp_path):
    """PEFT's own merge adds it twice, and then differs from the model that was trained."""
    base = tied()
    base.save_pretrained(tmp_path / "base")
    options = {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}
    adapter = trained(base, tmp_path / "adapter", **options)
    ptree("merge", tmp_path / "base", "--lora", adapter, "-o", tmp_path / "out")
    ours = loaded(type(base), tmp_path / "out")
    torch.testing.assert_close(ours(TOKENS).logits, with_adapter(base, adapter)(TOKENS).logits)


def test_a_change_to_one_name_of_a_pytorch_files_tie_reaches_only_that(ptree, tmp_path):
    base = tied()
    torch.save(base.state_dict(), tmp_path / "base.pt")
    adapter = trained(base, tmp_path / "adapter", target_modules=["lm_head"])
    tree = pt.edits.fold_lora(pt.open(tmp_path / "base.pt").tree, pt.open(adapter))
    pt.save(tmp_path / "out.safetensors", tree)
    ours = llama()
    ours.load_state_dict(load_file(tmp_path / "out.safetensors"))
    torch.testing.assert_close(ours(TOKENS).logits, with_adapter(base, adapter)(TOKENS).logits)


def test_arithmetic_on_a_state_dict_gives_one_that_the_model_loads(tmp_path):
    base = llama()
    adapter = trained(base, tmp_path / "adapter")
    before = {name: tensor.clone() for name, tensor in base.state_dict().items()}
    folded = pt.edits.fold_lora(before, pt.open(adapter))
    halfway = pt.edits.combine([before, folded])
    wanted = dict(with_adapter(base, adapter).merge_and_unload().state_dict())
    model = llama()
    model.load_state_dict(folded)
    torch.testing.assert_close(dict(model.state_dict()), wanted)
    torch.testing.assert_close(dict(halfway), {n: (before[n] + wanted[n]) / 2 for n in wanted})


def test_bfloat16_is_rounded_once_and_the_rest_is_copied(ptree, tmp_path):
    base = llama().bfloat16()
    base.save_pretrained(tmp_path / "base")
    adapter = trained(base, tmp_path / "adapter")
    report = ptree(
        "merge", tmp_path / "base", "--lora", adapter, "-o", tmp_path / "out", "--json"
    ).json
    assert [path[2] for path in report["folded"]] == ["0", "1"]
    exact = with_adapter(base.float(), adapter).merge_and_unload().state_dict()
    for name, ours in load_file(tmp_path / "out" / "model.safetensors").items():
        assert ours.dtype == torch.bfloat16
        torch.testing.assert_close(
            ours.float(), exact[name], rtol=2**-8 * ("q_proj" in name), atol=0
        )


def test_several_adapters_with_scales(ptree, tmp_path):
    base = llama()
    base.save_pretrained(tmp_path / "base")
    first = trained(base, tmp_path / "lr=0.1", target_modules=["q_proj", "v_proj"])
    second = trained(base, tmp_path / "second", seed=2)
    options = ("--lora", first, "--lora", f"{second}=-0.5", "-o", tmp_path / "out")
    ptree("merge", tmp_path / "base", *options)
    model = with_adapter(with_adapter(base, first).merge_and_unload(), second)
    with peft.helpers.rescale_adapter_scale(model, -0.5):
        assert_close(loaded(type(base), tmp_path / "out"), model.merge_and_unload())


def test_two_adapters_of_the_embedding_both_count(ptree, tmp_path):
    """Each also holds a copy of the base's embedding."""
    base = llama()
    base.save_pretrained(tmp_path / "base")
    a, b = (trained(base, tmp_path / str(n), n, target_modules=["embed_tokens"]) for n in (1, 2))
    ptree("merge", tmp_path / "base", "--lora", a, "--lora", b, "-o", tmp_path / "out")
    model = with_adapter(base, a)
    model.load_adapter(b, "b")
    theirs = model.merge_and_unload(adapter_names=["default", "b"])
    assert_close(loaded(type(base), tmp_path / "out"), theirs)


def test_a_base_that_was_saved_without_its_head(ptree, tmp_path):
    """As openai-community/gpt2 is."""
    base = gpt2()
    base.transformer.save_pretrained(tmp_path / "base")
    adapter = trained(base, tmp_path / "adapter", target_modules=["c_attn"])
    ptree("merge", tmp_path / "base", "--lora", adapter, "-o", tmp_path / "out")
    assert_close(
        loaded(type(base), tmp_path / "out"), with_adapter(base, adapter).merge_and_unload()
    )


def test_an_adapter_with_more_tokens_grows_the_vocabulary(ptree, tmp_path):
    base = llama()
    base.save_pretrained(tmp_path / "base")
    base.resize_token_embeddings(44, mean_resizing=False)
    adapter = trained(base, tmp_path / "adapter", modules_to_save=["embed_tokens", "lm_head"])
    ptree("merge", tmp_path / "base", "--lora", adapter, "-o", tmp_path / "out")
    assert_close(
        loaded(type(base), tmp_path / "out"), with_adapter(base, adapter).merge_and_unload()
    )


Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("base_options", "config", "tensors", "reason"),
    [
        (
            {"hidden_size": 32},
            {},
            {},
            "layers.0.self_attn.q_proj.weight: is [32, 32] in the base",
        ),
        ({"num_hidden_layers": 1}, {}, {}, "layers.1.self_attn.q_proj.weight: the adapter changes"),
        ({}, {"peft_type": "IA3"}, {}, "peft_type = 'IA3'"),
        ({}, {"init_lora_weights": "pissa"}, {}, "init_lora_weights = 'pissa'"),
        ({}, {"layer_replication": [[0, 2]]}, {}, "layer_replication"),
        ({}, {"r": 8}, {}, "has rank 8"),
        ({}, {"rank_pattern": {"(": 4}}, {}, "is no regular expression"),
        ({}, {"lora_alpha": "six"}, {}, "adapter_config.json is damaged"),
        ({}, {"use_dora": True}, {}, "lora_magnitude_vector is missing"),
        ({}, {}, {f"{Q}.lora_B.weight": None}, "q_proj: lora_B is missing"),
        ({}, {}, {f"{Q}.lora_E": torch.ones(4)}, "q_proj.lora_E: ptree does not know"),
        ({}, {}, {f"{Q}.gate": torch.ones(4)}, "q_proj.gate: the adapter changes"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(
    ptree, tmp_path, base_options, config, tensors, reason
):
    llama(**base_options).save_pretrained(tmp_path / "base")
    adapter = trained(llama(), tmp_path / "adapter")
    file, settings = adapter / "adapter_model.safetensors", adapter / "adapter_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | config))
    save_file({k: v.clone() for k, v in (load_file(file) | tensors).items() if v is not None}, file)
    refused = ptree("merge", tmp_path / "base", "--lora", adapter, "-o", tmp_path / "out", status=2)
    assert reason in refused.err
    assert not (tmp_path / "out").exists()
