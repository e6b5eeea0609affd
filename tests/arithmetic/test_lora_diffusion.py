"""diffusers' and kohya's LoRA files, against `fuse_lora`."""

import copy
import re

import diffusers as d
import peft
import pytest
import torch
import transformers
from diffusers.loaders.lora_conversion_utils import swap_scale_shift
from safetensors.torch import load_file, save_file

from tests.arithmetic.models import SIZES, loaded, saved

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
NONE = dict.fromkeys(("vae", "tokenizer", "tokenizer_2"))


def clip(cls=transformers.CLIPTextModel):
    ids = {"bos_token_id": 0, "eos_token_id": 1, "projection_dim": 8}
    return cls(transformers.CLIPTextConfig(**SIZES, **ids, num_hidden_layers=1))


def sdxl():
    torch.manual_seed(0)
    unet = d.UNet2DConditionModel(
        block_out_channels=(8, 16),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=16,
        attention_head_dim=2,
        norm_num_groups=4,
    )
    second = clip(transformers.CLIPTextModelWithProjection)
    parts = {"text_encoder": clip(), "text_encoder_2": second, "scheduler": d.DDIMScheduler()}
    return d.StableDiffusionXLPipeline(unet=unet, **parts, **NONE, add_watermarker=False)


def flux():
    torch.manual_seed(0)
    sizes = {"attention_head_dim": 8, "num_attention_heads": 2, "joint_attention_dim": 16}
    model = d.FluxTransformer2DModel(num_layers=1, num_single_layers=1, **sizes)
    parts = {"text_encoder": clip(), "text_encoder_2": None, "transformer": model}
    return d.FluxPipeline(scheduler=d.FlowMatchEulerDiscreteScheduler(), **parts, **NONE)


def weights(pipeline):
    models = {k: x for k, x in pipeline.components.items() if isinstance(x, torch.nn.Module)}
    return {name: dict(model.state_dict()) for name, model in models.items()}


def fused(pipeline, file, scale=1.0):
    pipeline.load_lora_weights(file)
    pipeline.fuse_lora([*weights(pipeline)], lora_scale=scale)
    pipeline.unload_lora_weights()
    return weights(pipeline)


def folded(ptree, pipeline, file, folder, scale=1.0):
    base = saved(folder / "base", pipeline)
    assert ptree("merge", base, "--lora", f"{file}={scale}", "-o", folder / "out").err == ""
    absent = {name: None for name, part in pipeline.components.items() if part is None}
    return weights(type(pipeline).from_pretrained(folder / "out", **absent))


def diffusers_file(pipeline, folder, has_settings=True):
    layers = {}
    for n, name in enumerate(weights(pipeline)):
        targets = ["to_q", "to_out.0", "conv1", "q_proj", "fc2"]
        config = peft.LoraConfig(
            r=2, lora_alpha=3 + n, target_modules=targets, init_lora_weights=False
        )
        model = peft.inject_adapter_in_model(config, copy.deepcopy(getattr(pipeline, name)))
        layers[f"{name}_lora_layers"] = peft.get_peft_model_state_dict(model)
        if has_settings:
            layers[f"{name}_lora_adapter_metadata"] = config.to_dict()
    type(pipeline).save_lora_weights(folder / "lora", **layers)
    return folder / "lora"


def kohya_file(folder, shapes):
    tensors = {}
    for name, (rows, *rest) in shapes.items():
        tensors[f"{name}.lora_down.weight"] = torch.randn(2, *rest)
        tensors[f"{name}.lora_up.weight"] = torch.randn(rows, 2, *[1] * len(rest[1:]))
        tensors[f"{name}.alpha"] = torch.tensor(0.5)
    save_file(tensors, folder / "kohya.safetensors")
    return folder / "kohya.safetensors"


def kohya_names(prefix, model, pattern):
    modules = {n: x for n, x in model.named_modules() if re.search(pattern, n)}
    return {prefix + n.replace(".", "_"): x.weight.shape for n, x in modules.items()}


@pytest.mark.parametrize(("make", "has_settings"), [(sdxl, True), (sdxl, False), (flux, True)])
def test_diffusers_own_file(ptree, tmp_path, make, has_settings):
    file = diffusers_file(make(), tmp_path, has_settings)
    torch.testing.assert_close(folded(ptree, make(), file, tmp_path, 0.7), fused(make(), file, 0.7))


def test_kohyas_file_with_diffusers_blocks_and_both_text_encoders(ptree, tmp_path):
    pipeline = sdxl()
    shapes = kohya_names("lora_unet_", pipeline.unet, r"(to_[qkv]|to_out\.0|proj_in|net\.2|conv1)$")
    shapes |= kohya_names("lora_te1_text_model_", pipeline.text_encoder, r"(_proj|fc1)$")
    shapes |= kohya_names("lora_te2_", pipeline.text_encoder_2, r"(_proj|fc1)$")
    file = kohya_file(tmp_path, shapes)
    torch.testing.assert_close(folded(ptree, pipeline, file, tmp_path), fused(sdxl(), file))


def test_kohyas_file_with_the_original_unets_blocks(ptree, tmp_path):
    shapes = {
        "input_blocks_1_0_in_layers_2": (8, 8, 3, 3),
        "input_blocks_2_0_emb_layers_1": (8, 32),
        "input_blocks_3_0_op": (8, 8, 3, 3),
        "input_blocks_4_0_skip_connection": (16, 8, 1, 1),
        "input_blocks_5_1_transformer_blocks_0_attn2_to_k": (16, 16),
        "middle_block_1_transformer_blocks_0_ff_net_0_proj": (128, 16),
        "middle_block_2_out_layers_3": (16, 16, 3, 3),
        "output_blocks_1_1_proj_out": (16, 16, 1, 1),
        "output_blocks_2_2_conv": (16, 16, 3, 3),
        "output_blocks_5_0_out_layers_3": (8, 8, 3, 3),
        "time_embed_2": (32, 32),
    }
    file = kohya_file(tmp_path, {f"lora_unet_{name}": shape for name, shape in shapes.items()})
    torch.testing.assert_close(folded(ptree, sdxl(), file, tmp_path), fused(sdxl(), file))


def test_kohyas_file_for_flux(ptree, tmp_path):
    sides = {"attn_qkv": (48, 16), "attn_proj": (16, 16), "mod_lin": (96, 16)}
    sides |= {"mlp_0": (64, 16), "mlp_2": (16, 64)}
    shapes = {f"double_blocks_0_{k}_{n}": x for k in ("img", "txt") for n, x in sides.items()}
    shapes |= {"single_blocks_0_linear2": (16, 80), "single_blocks_0_modulation_lin": (48, 16)}
    file = kohya_file(tmp_path, {f"lora_unet_{name}": shape for name, shape in shapes.items()})
    torch.testing.assert_close(folded(ptree, flux(), file, tmp_path), fused(flux(), file))


def test_the_layers_of_flux_that_diffusers_passes_over_or_takes_only_at_full_size(ptree, tmp_path):
    names = "lora_unet_single_blocks_0_linear1", "lora_unet_final_layer_adaLN_modulation_1"
    file = kohya_file(tmp_path, dict(zip(names, [(112, 16), (32, 16)], strict=True)))
    stored, wanted = load_file(file), weights(flux())
    fused_rows, modulation = (
        stored[f"{name}.lora_up.weight"] @ stored[f"{name}.lora_down.weight"] / 4 for name in names
    )
    parts = ("attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp")
    for name, rows in zip(parts, fused_rows.split([16, 16, 16, 64]), strict=True):
        wanted["transformer"][f"single_transformer_blocks.0.{name}.weight"] += rows
    wanted["transformer"]["norm_out.linear.weight"] += swap_scale_shift(modulation)
    torch.testing.assert_close(folded(ptree, flux(), file, tmp_path), wanted)


def test_one_component_takes_its_own_part(ptree, tmp_path):
    base, file = saved(tmp_path / "base", sdxl()), diffusers_file(sdxl(), tmp_path)
    wanted = fused(sdxl(), file)
    for name in ("unet", "text_encoder_2"):
        said = ptree("merge", base / name, "--lora", file, "-o", tmp_path / name).err
        assert "left out the text_encoder of" in said
        ours = loaded(type(getattr(sdxl(), name)), tmp_path / name)
        torch.testing.assert_close(dict(ours.state_dict()), wanted[name])


def test_another_kind_of_adapter_is_refused_by_name(ptree, tmp_path):
    save_file({"lora_unet_conv_in.hada_w1_a": torch.ones(8, 2)}, file := tmp_path / "a.safetensors")
    base = saved(tmp_path / "base", sdxl().unet)
    assert "hada_w1_a" in ptree("merge", base, "--lora", file, "-o", tmp_path / "out", status=2).err
