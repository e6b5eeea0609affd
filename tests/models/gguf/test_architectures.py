import json
import shutil

import gguf
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import transformers

from ptreecli.models.gguf.architectures import ARCHITECTURES
from ptreecli.models.gguf.model import GgufModel
from tests.models.gguf import llamacpp
from tests.models.gguf.samples import PROMPT, distance, edit_json, load, save_model


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


TRAINED = {"original_max_position_embeddings": 64}
YARN = {"factor": 4.0, **TRAINED}
FACTORS = {"short_factor": [*np.linspace(1, 3, 12)], "long_factor": [*np.linspace(2, 9, 12)]}
LONG = rope("longrope", partial_rotary_factor=0.75, **FACTORS)
GEMMA = {"query_pre_attn_scalar": 32, "sliding_window": 8}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5000.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
CASES = {
    "llama": ("llama", rope("default") | {"attention_bias": True, "mlp_bias": True}),
    "llama linear": ("llama", rope("linear", factor=3.0) | {"rms_norm_eps": 0.01}),
    "llama yarn": ("llama", rope("yarn", attention_factor=1.4, **YARN)),
    "llama 3": (
        "llama",
        rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **YARN)
        | {"tie_word_embeddings": True},
    ),
    "mistral": ("mistral", {}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "qwen2": ("qwen2", {"head_dim": 16}),
    "qwen2 yarn": ("qwen2", rope("yarn", **YARN) | {"head_dim": 16}),
    "qwen3": ("qwen3", {"tie_word_embeddings": True}),
    "qwen3 linear": ("qwen3", rope("linear", factor=2.0)),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 2.0}),
    "gemma3": ("gemma3_text", GEMMA | {"num_hidden_layers": 6, "rope_parameters": GEMMA3_ROPE}),
    "phi3": ("phi3", {"head_dim": 16}),
    "phi3 longrope": ("phi3", LONG | TRAINED | {"hidden_size": 128}),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folders = {}

    def folder_of(case):
        if case not in folders:
            kind, settings = CASES[case]
            folders[case] = save_model(tmp_path_factory.mktemp("model"), kind, **settings)
        return folders[case]

    return folder_of


@pytest.fixture
def error(ptree, tmp_path):
    """Of llama.cpp's logits, against those that transformers gets from `folder`."""

    def measure(folder, *options, source=None, context=256):
        ptree("convert", source or folder, tmp_path / "out.gguf", "--force", *options)
        return distance(folder, *llamacpp.logits(tmp_path / "out.gguf", PROMPT, context))

    return measure


def test_every_architecture_and_rope_has_a_case():
    assert {kind for kind, _ in CASES.values()} == ARCHITECTURES.keys()
    tried = {each.get("rope_parameters", {}).get("rope_type") for _, each in CASES.values()}
    assert tried >= {kind for each in ARCHITECTURES.values() for kind in each.ropes}


@pytest.mark.parametrize("case", [case for case in CASES if "longrope" not in case])
def test_llama_cpp_gives_the_logits_of_transformers(case, saved, error):
    assert error(saved(case)) < 1e-3


@pytest.mark.parametrize(("trained", "context"), [(256, 256), (16, 512)])
def test_longrope_has_its_short_and_its_long_factors(trained, context, tmp_path, error):
    settings = {"original_max_position_embeddings": trained, "max_position_embeddings": 1024}
    folder = save_model(tmp_path / "in", "phi3", hidden_size=128, **LONG, **settings)
    assert error(folder, context=context) < 1e-3


@pytest.mark.parametrize(
    ("case", "without"),
    [
        *[(case, {"pairs_rows": False}) for case in ("llama", "mistral", "mixtral")],
        *[(case, {"pairs_rows": True}) for case in ("qwen2", "qwen3", "qwen3_moe")],
        *[(case, {"norm_offset": 0}) for case in ("gemma2", "gemma3")],
        ("gemma2", {"keys": {}}),
    ],
    ids=str,
)
def test_the_logits_show_a_wrong_transform(case, without, saved, error, monkeypatch):
    kind = CASES[case][0]
    monkeypatch.setitem(ARCHITECTURES, kind, ARCHITECTURES[kind]._replace(**without))
    assert error(saved(case)) > 0.02


@pytest.mark.parametrize(
    ("case", "lost"),
    [
        ("llama", "freq_base"),
        ("llama linear", "scaling"),
        ("llama yarn", "attn_factor"),
        ("llama 3", "rope_freqs"),
        ("qwen2 yarn", "scaling"),
        ("gemma3", "freq_base_swa"),
        ("gemma3", "scaling"),
        ("phi3 longrope", "rope_factors"),
    ],
)
def test_the_logits_show_a_lost_part_of_the_rope(case, lost, saved, error, monkeypatch):
    def rope(self, whole=GgufModel.rope):
        return [{key: x for key, x in part.items() if lost not in key} for part in whole(self)]

    monkeypatch.setattr(GgufModel, "rope", rope)
    assert error(saved(case)) > 0.02


@pytest.mark.parametrize("case", CASES)
def test_the_way_back_gives_the_same_model(case, saved, ptree, tmp_path):
    ptree("convert", folder := saved(case), file := tmp_path / "m.gguf")
    done = ptree("convert", file, tmp_path / "back", "--to", "safetensors", "--config-from", folder)
    assert "warning" not in done.err
    back, wanted = load(tmp_path / "back").state_dict(), load(folder).state_dict()
    for name, weight in wanted.items():
        np.testing.assert_allclose(back[name], weight, rtol=0, atol=2e-7 * ("gemma" in case))


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_the_defaults_are_those_of_transformers(kind):
    config = transformers.AutoConfig.for_model(kind).to_dict()
    rope = config["rope_parameters"]
    config |= rope.get("full_attention", rope)
    config["rope_local_base_freq"] = rope.get("sliding_attention", {}).get("rope_theta")
    # These follow from other settings, or are absent where they change nothing.
    unlike = {"sliding_window", "max_window_layers"} if "qwen" in kind else {"hidden_act"}
    defaults = {key: x for key, x in ARCHITECTURES[kind].defaults.items() if key not in unlike}
    assert defaults == {key: config[key] for key in defaults}


@pytest.mark.parametrize("case", ["llama 3", "gemma3"])
def test_a_config_of_transformers_4_gives_the_same_file(case, saved, ptree, tmp_path):
    ptree(
        "convert", folder := saved(case), old := tmp_path / "a" / folder.name, "--to", "safetensors"
    )
    stated = json.loads((old / "config.json").read_text())["rope_parameters"]
    scaling = stated.get("full_attention", stated)
    older = {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling, "layer_types": ...}
    edit_json(old / "config.json", rope_parameters=..., rope_local_base_freq=100.0, **older)
    ptree("convert", folder, tmp_path / "new.gguf")
    ptree("convert", old, tmp_path / "old.gguf")
    assert (tmp_path / "old.gguf").read_bytes() == (tmp_path / "new.gguf").read_bytes()


@pytest.mark.parametrize("case", ["mixtral", "qwen3_moe", "qwen3"])
def test_a_state_dict_with_fused_experts_or_a_tied_head(case, saved, error, tmp_path):
    state = {name: x.clone() for name, x in load(saved(case)).state_dict().items()}
    safetensors.torch.save_file(state, source := tmp_path / "state.safetensors")
    assert error(saved(case), "--config-from", saved(case), source=source) < 1e-3
    assert ("output.weight" in llamacpp.tensors(tmp_path / "out.gguf")) == (case != "qwen3")


def test_gemma_3_with_vision_gives_its_text_model(saved, ptree, tmp_path):
    text = load(folder := saved("gemma3"))
    eyes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 32}
    vision = transformers.SiglipVisionConfig(num_attention_heads=1, **eyes)
    config = transformers.Gemma3Config(
        text_config=text.config, vision_config=vision, mm_tokens_per_image=4
    )
    whole = transformers.Gemma3ForConditionalGeneration(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(tmp_path / "in")
    (tmp_path / "in/tokenizer.json").write_bytes((folder / "tokenizer.json").read_bytes())
    done = ptree("convert", tmp_path / "in", tmp_path / "m.gguf", "--json")
    assert [each["name"] for each in done.json["left_out"]] == ["the vision tower"]
    assert distance(folder, *llamacpp.logits(tmp_path / "m.gguf", PROMPT)) < 1e-3


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
@pytest.mark.parametrize("case", ["gemma2", "mixtral", "llama"])
def test_a_cast_leaves_norms_and_routers_exact(case, dtype, saved, error, ptree, tmp_path):
    assert error(saved(case), "--cast", dtype) < 0.1
    ptree("convert", saved(case), tmp_path / "exact.gguf")
    exact = llamacpp.tensors(tmp_path / "exact.gguf")
    for name, each in llamacpp.tensors(tmp_path / "out.gguf").items():
        if each.data.ndim == 1 or "gate_inp" in name:
            assert each.data.tobytes() == exact[name].data.tobytes()
        else:
            assert each.tensor_type.name == dtype.upper()
    file_type = gguf.GGUFReader(tmp_path / "out.gguf").fields["general.file_type"].contents()
    assert gguf.LlamaFileType(file_type).name == f"MOSTLY_{dtype.upper()}"


@pytest.mark.parametrize(
    ("case", "setting", "named"),
    [
        ("llama", "hidden_act=gelu", "hidden_act"),
        ("llama", "rope_parameters.rope_type=dynamic", "'dynamic' rope"),
        ("qwen2 yarn", "rope_parameters.beta_fast=8", "beta_fast"),
        ("qwen3 linear", "rope_parameters.rope_type=llama3", "'llama3' rope for qwen3"),
        ("qwen3_moe", "norm_topk_prob=false", "norm_topk_prob"),
        ("qwen2", "head_dim=32", "head_dim"),
        ("phi3", "sliding_window=100", "sliding_window"),
        ("gemma2", "attn_logit_softcapping=null", "attn_logit_softcapping"),
        ("gemma2", 'layer_types=["full_attention","sliding_attention"]', "layer_types"),
        ("gemma3", "query_pre_attn_scalar=64", "query_pre_attn_scalar"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused(
    case, setting, named, saved, refused, tmp_path
):
    out = tmp_path / "m.gguf"
    assert named in refused("gguf-differs", out, "convert", saved(case), out, "--config", setting)


@pytest.mark.remedy("gguf-differs")
def test_a_sliding_window_must_cover_the_context(refused, error, tmp_path):
    folder, out = save_model(tmp_path / "in", "mistral", sliding_window=128), tmp_path / "m.gguf"
    assert "--config max_position_embeddings=128" in refused(
        "gguf-differs", out, "convert", folder, out
    )
    assert error(folder, "--config", "max_position_embeddings=128") < 1e-3


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--config", "model_type=gpt2"], "model_type 'gpt2'"),
        (["--config", "head_dim=16", "--allow=stale-config"], "config.json calls for"),
        (["--config", "hidden_size="], "lacks 'hidden_size'"),
        (["--drop", "model.norm", "--allow=stale-config"], "model.norm.weight: is missing"),
        (["--drop", "tokenizer.json"], "there is no tokenizer.json"),
        (["--drop", "config.json"], "there is no config.json"),
        (["--set", "score.weight=1.0:f32"], "has no score.weight"),
        (["--cast", "fp8e4m3"], "not plain floats"),
        (["--quantize", "int4"], "q4_k_m"),
    ],
)
def test_bad_input_is_named(options, cause, saved, ptree, tmp_path):
    assert cause in ptree("convert", saved("mistral"), tmp_path / "m.gguf", *options, status=2).err
    assert not [*tmp_path.iterdir()]


def test_the_config_follows_dropped_layers(saved, ptree, error, tmp_path):
    edit = ["--drop", "model.layers.1"]
    ptree("convert", saved("llama"), tmp_path / "cut", "--to", "safetensors", *edit)
    assert error(tmp_path / "cut", *edit, source=saved("llama")) < 1e-3


@pytest.mark.parametrize("budget", ["1MiB", "1GiB"])
def test_rows_are_reordered_alike_in_any_budget(budget, ptree, tmp_path):
    folder = save_model(tmp_path / "in", hidden_size=768, head_dim=96, num_hidden_layers=1)
    ptree("convert", folder, tmp_path / "m.gguf", "--max-memory", budget)
    rows = safetensors.numpy.load_file(folder / "model.safetensors")[
        "model.layers.0.self_attn.q_proj.weight"
    ]
    wanted = rows.reshape(4, 2, 48, 768).swapaxes(1, 2).reshape(rows.shape)
    np.testing.assert_array_equal(
        llamacpp.tensors(tmp_path / "m.gguf")["blk.0.attn_q.weight"].data, wanted
    )


@pytest.mark.parametrize("case", ["llama linear", "llama 3"])
def test_the_way_back_needs_a_config_with_the_files_rope(case, saved, ptree, refused, tmp_path):
    ptree("convert", saved(case), file := tmp_path / "m.gguf")
    plain, out = shutil.copytree(saved(case), tmp_path / "plain"), tmp_path / "out"
    edit_json(plain / "config.json", **rope("default"))
    command = "convert", file, out, "--to", "safetensors", "--config-from", plain
    assert "rope" in refused("stale-config", out, *command)
