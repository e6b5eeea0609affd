"""Adapters of models whose loader renames, stacks, fuses or transposes what is stored."""

import pytest
import torch
import transformers as t
from safetensors.torch import load_file, save_file

from tests.arithmetic.models import SIZES, TOKENS, loaded, saved, trained, with_adapter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
TEXT = SIZES | {"num_hidden_layers": 1, "num_key_value_heads": 2, "head_dim": 8}
TEXT |= {"initializer_range": 0.15, "pad_token_id": 0}
VISION = {key: x for key, x in TEXT.items() if key != "vocab_size"} | {
    "image_size": 8,
    "patch_size": 4,
}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
ALL, FUSED = {"target_modules": "all-linear"}, {"target_parameters": ["gate_up_proj", "down_proj"]}


def mixtral(**sizes):
    return t.MixtralForCausalLM(t.MixtralConfig(**TEXT | EXPERTS | sizes))


def gpt_oss():
    return t.GptOssForCausalLM(t.GptOssConfig(**TEXT | EXPERTS | {"intermediate_size": 16}))


def llava():
    parts = {"text_config": t.LlamaConfig(**TEXT), "vision_config": t.CLIPVisionConfig(**VISION)}
    return t.LlavaForConditionalGeneration(t.LlavaConfig(**parts, image_token_id=39))


def vit():
    return t.ViTForImageClassification(t.ViTConfig(**VISION))


def openai_gpt():
    config = t.OpenAIGPTConfig(vocab_size=16, n_embd=16, n_layer=1, n_head=2)
    return t.OpenAIGPTLMHeadModel(config)


def nomic_bert():
    return t.NomicBertForMaskedLM(t.NomicBertConfig(**TEXT))


CASES = {
    "experts that are stored apart": (mixtral, ALL),
    "square experts": (lambda: mixtral(intermediate_size=16), FUSED),
    "one matrix of the experts": (mixtral, {"target_parameters": ["experts.down_proj"]}),
    "a saved router": (mixtral, {"modules_to_save": ["gate"]}),
    "saved experts": (mixtral, {"modules_to_save": ["experts"]}),
    "stacked, transposed experts": (gpt_oss, FUSED),
    "only their square matrix": (gpt_oss, {"target_parameters": ["down_proj"]}),
    "renamed, with a vision tower": (llava, ALL),
    "renamed layers": (vit, ALL | {"modules_to_save": ["classifier"]}),
    "square Conv1D and Linear": (openai_gpt, {"target_modules": ["c_proj", "lm_head"]}),
    "split from one stored matrix": (nomic_bert, {"target_modules": ["q_proj", "v_proj"]}),
}


@pytest.mark.parametrize("case", CASES)
def test_the_folded_model_gives_the_adapters_outputs(ptree, tmp_path, case):
    torch.manual_seed(0)
    model, out = CASES[case][0](), tmp_path / "out"
    base, adapter = (
        saved(tmp_path / "base", model),
        trained(model, tmp_path / "a", **CASES[case][1]),
    )
    assert ptree("merge", base, "--lora", adapter, "-o", out).err == ""
    ours, theirs = loaded(type(model), out), with_adapter(model, adapter)
    given = torch.randn(1, 3, 8, 8) if model.main_input_name == "pixel_values" else TOKENS
    torch.testing.assert_close(ours(given).logits, theirs(given).logits, atol=1e-4, rtol=1e-4)
    if "lm_head" not in CASES[case][1].get("target_modules", ()):
        torch.testing.assert_close(ours.state_dict(), theirs.merge_and_unload().state_dict())


def test_an_adapter_from_before_experts_were_stacked(ptree, tmp_path):
    base, adapter = saved(tmp_path / "base", mixtral()), trained(mixtral(), tmp_path / "adapter")
    name = "model.layers.0.block_sparse_moe.experts.1.w3"
    a, b = torch.randn(4, 16), torch.randn(24, 4)
    factors = {f"base_model.model.{name}.lora_{n}.weight": x for n, x in {"A": a, "B": b}.items()}
    save_file(factors, adapter / "adapter_model.safetensors")
    ptree("merge", base, "--lora", adapter, "-o", tmp_path / "out")
    wanted = load_file(base / "model.safetensors")
    wanted[f"{name}.weight"] += 6 / 4 * b @ a
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), wanted)


def test_untying_t5s_head_is_refused_and_right_in_transformers_5(ptree, refused, tmp_path):
    config = t.T5Config(vocab_size=40, d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2)
    model, out = t.T5ForConditionalGeneration(config), tmp_path / "out"
    adapter = trained(model, tmp_path / "adapter", target_modules=["lm_head"])
    merge = ("merge", saved(tmp_path / "base", model), "--lora", adapter, "-o", out)
    refused("stale-config", out, *merge)
    ptree(*merge, "--allow", "stale-config")
    given = {"input_ids": TOKENS, "decoder_input_ids": TOKENS}
    ours, theirs = loaded(type(model), out), with_adapter(model, adapter)
    torch.testing.assert_close(ours(**given).logits, theirs(**given).logits)
