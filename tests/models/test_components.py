"""A pipeline or a sentence encoder that a chain of jobs writes is whole, and means the same."""

import diffusers
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer, models

FOLDER = "--to=safetensors"


def save_encoder(folder, pooling):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 7}
    body = folder.with_name("body")
    transformers.BertModel(transformers.BertConfig(**sizes)).save_pretrained(body)
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b"]
    transformers.BertTokenizer(vocab={x: n for n, x in enumerate(tokens)}).save_pretrained(body)
    modules = [models.Transformer(str(body)), models.Pooling(16, pooling), models.Dense(16, 6)]
    SentenceTransformer(modules=modules).save(str(folder))


def save_pipeline(folder, prediction):
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = diffusers.UNet2DModel(8, block_out_channels=[8], norm_num_groups=4, **blocks)
    scheduler = diffusers.DDPMScheduler(prediction_type=prediction)
    diffusers.DDPMPipeline(unet, scheduler).save_pretrained(folder)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("components")
    for name in ("mean", "cls"):
        save_encoder(root / name, name)
    for name in ("epsilon", "v_prediction"):
        save_pipeline(root / name, name)
    return root


def output_of(folder):
    if (folder / "modules.json").exists():
        return SentenceTransformer(str(folder)).encode(["a b"])
    pipeline, seed = diffusers.DDPMPipeline.from_pretrained(folder), torch.manual_seed(0)
    return pipeline(generator=seed, num_inference_steps=2, output_type="np").images


def assert_alike(found, wanted):
    torch.testing.assert_close(output_of(found), output_of(wanted), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("first", "second"), [("mean", "cls"), ("epsilon", "v_prediction")])
def test_outputs_that_mean_other_things_need_a_choice(
    ptree, refused, root, tmp_path, first, second
):
    merge = "merge", root / first, root / second, "-o", (out := tmp_path / "out")
    for method in ("--average", "--overwrite"):
        refused("stale-config", out, *merge, method)
    ptree(*merge, "--overwrite", "--config-from", root / second)
    assert_alike(out, root / second)


@pytest.mark.parametrize(
    ("name", "own", "other"),
    [("mean", "2_Dense", "z"), ("mean", "2_Dense", "2_Dense.z"), ("epsilon", "unet", "unet.z")],
)
def test_a_component_must_get_its_names_back(ptree, refused, root, tmp_path, name, own, other):
    ptree("convert", root / name, stop := tmp_path / "stop.zarr", f"--rename={own}={other}")
    convert = "convert", stop, (out := tmp_path / "out"), FOLDER
    refused("stale-config", out, *convert)
    ptree(*convert, f"--rename={other}={own}", "--config-from", root / name)
    assert_alike(out, root / name)


def test_an_encoder_cannot_lose_a_module(refused, root, tmp_path):
    out = tmp_path / "out"
    refused("stale-config", out, "convert", root / "mean", out, FOLDER, "--drop=2_Dense")
