"""Makes tests/fixtures/mergekit: tiny float32 models, and what mergekit makes of them by each of
the files in `cases.yml`.

Run it with HF_HUB_OFFLINE=1, and the Python of an environment that has mergekit.
"""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path

import peft
import tokenizers
import torch
import transformers
import yaml
from mergekit.scripts.run_yaml import main as mergekit_yaml
from safetensors.torch import load_file, save_file

FIXTURES = Path(__file__).parents[1] / "tests" / "fixtures" / "mergekit"
TOKENS = ["<unk>", "<s>", "</s>", *"abcdefghi"]
TEMPLATE = "{% for m in messages %}<user>{{ m.content }}<end>{% endfor %}"
ADDED = {"chat": ["<user>", "<end>"], "code": ["<end>", "<tab>", "<fill>"]}
CHATS = [["user"], ["system", "user", "assistant", "user"]]
SIZES = {"hidden_size": 4, "intermediate_size": 6, "num_hidden_layers": 4, "num_attention_heads": 2}


def make_models(folder):
    def noise(shape, seed):
        return torch.randn(shape, generator=torch.Generator().manual_seed(seed))

    for seed, name in enumerate(["base", "a", "b", "c", "tied", *ADDED]):
        vocabulary = {token: n for n, token in enumerate(TOKENS)}
        inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=inner, unk_token="<unk>", bos_token="<s>", eos_token="</s>"
        )
        tokenizer.add_tokens(ADDED.get(name, []), special_tokens=True)
        tokenizer.chat_template = TEMPLATE if name in ADDED else None
        tokenizer.save_pretrained(folder / name)
        config = {"vocab_size": len(tokenizer), "tie_word_embeddings": name == "tied", **SIZES}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**config))
        for n, weight in enumerate(model.parameters()):
            # Vectors stay nearly parallel, as norms do, and matrices do not.
            change = noise(weight.shape, 1000 * seed + n) + noise(weight.shape, 100 + n)
            weight.data = (
                noise(weight.shape, n) + bool(seed) * 0.003 * 50 ** (weight.ndim - 1) * change
            )
        model.save_pretrained(folder / name)
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(model, config).save_pretrained(folder / "lora", save_embedding_layers=False)
    (folder / "lora" / "README.md").unlink()


def prompts(tokenizer):
    """What the chat template makes of each chat."""
    chats = [(roles, asks) for roles in CHATS for asks in (False, True)]
    return [
        (
            chat,
            asks,
            tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=asks),
        )
        for roles, asks in (chats if tokenizer.chat_template else ())
        for chat in [[{"role": role, "content": f" {role[0]} "} for role in roles]]
    ]


def merged(recipe, scratch):
    """The weights that mergekit writes, with its config and tokenizer as their metadata."""
    (scratch / "recipe.yml").write_text(yaml.safe_dump(recipe, sort_keys=False))
    out, options = (
        scratch / "out",
        ["--quiet", "--no-write-model-card", "--lora-merge-cache", str(scratch / "cache")],
    )
    mergekit_yaml([str(scratch / "recipe.yml"), str(out), *options], standalone_mode=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    facts = {
        "config": json.loads((out / "config.json").read_text()),
        "vocabulary": dict(sorted(tokenizer.get_vocab().items())),
        "prompts": prompts(tokenizer),
    }
    weights = {name: x for file in out.glob("*.safetensors") for name, x in load_file(file).items()}
    return weights, {"facts": json.dumps(facts)}


def main():
    for name in ("models", "results"):
        shutil.rmtree(FIXTURES / name, ignore_errors=True)
        (FIXTURES / name).mkdir()
    make_models(FIXTURES / "models")
    for name, recipe in yaml.safe_load((FIXTURES / "cases.yml").read_text()).items():
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(FIXTURES / "models"):
            weights, metadata = merged(recipe, Path(scratch))
            save_file(weights, FIXTURES / "results" / f"{name}.safetensors", metadata)


if __name__ == "__main__":
    main()
