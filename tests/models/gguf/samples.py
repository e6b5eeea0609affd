"""Tiny models whose logits show any mistake, and tokenizers of each kind."""

import functools
import json

import numpy as np
import torch
import transformers
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    models,
    normalizers,
    pre_tokenizers as splitters,
    processors,
    trainers,
)

PROMPT = "The quick brown fox, 12345 times over: it jumps and it doesn't stop. Why not?"
HARD_TEXT = (
    "In 2024 they'd paid $1234567.89, I'M SURE; it's 3.14159 or ½ x² ٣٤٥.\n"
    "Crème brûlée à ÉCOLE, Ångström, naïveÉté straße İstanbul ПриветМир ΑλφαΒήτα नमस्ते दुनिया\n"
    "日本語のテキスト、中文。한국어 🙂👩‍👩‍👧 🇫🇷!!\r\n"
    "a  b   c    d\t\te \n \n\n      indented   7  88 camelCaseHTTPServer path/to/x.py;/\n//  \n"
    "<|end|>after <|end|> spaced<tool>call<tool> x <|end|><|end|>\n the end  "
)

LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN2 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
GPT4O = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
BYTES = splitters.ByteLevel(add_prefix_space=False, use_regex=False)
GPT2 = splitters.ByteLevel(add_prefix_space=False)


def split_by(expression, behavior="isolated", invert=False):
    return splitters.Sequence([splitters.Split(Regex(expression), behavior, invert), BYTES])


@functools.cache
def _trained(on_bytes):
    """Its merges cross every border, so that a text that is split elsewhere gets other ids."""
    tokenizer = Tokenizer(models.BPE())
    alphabet = splitters.ByteLevel.alphabet() if on_bytes else []
    tokenizer.pre_tokenizer = BYTES if on_bytes else splitters.Metaspace(split=False)
    text = HARD_TEXT.replace("<|end|>", "").replace("<tool>", "")
    text = text if on_bytes else text.replace("🙂", "").replace("語", "")
    pieces = [text[at : at + 3] for at in range(len(text))]
    trainer = trainers.BpeTrainer(vocab_size=1200, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(pieces, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return list(model["vocab"]), [*map(tuple, model["merges"])]


def _finished(tokenizer, first, **flags):
    tokenizer.add_special_tokens(["<s>", "<unk>", "<|endoftext|>"])
    special = [AddedToken(text, normalized=False, **flags) for text in ("</s>", "<|end|>")]
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens([AddedToken("<tool>", normalized=False, **flags)])
    if first:
        ids = [("<s>", tokenizer.token_to_id("<s>"))]
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=ids)
    return tokenizer


def byte_level(splitter=GPT2, *, whole_words=False, first=False, normalizer=None):
    tokens, merges = _trained(True)
    vocab = {token: n for n, token in enumerate([*tokens, "Ġindented"])}  # No merge makes that.
    tokenizer = Tokenizer(models.BPE(vocab, merges, ignore_merges=whole_words))
    tokenizer.pre_tokenizer, tokenizer.normalizer = splitter, normalizer
    return _finished(tokenizer, first)


def sentencepiece(*, prefix=False, splitter=None, **flags):
    tokens, merges = _trained(False)
    tokens = ["<unk>", "<s>", "</s>", *[f"<0x{n:02X}>" for n in range(256)], *sorted(tokens)]
    vocab = {token: n for n, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    steps = [*[normalizers.Prepend("▁")] * prefix, normalizers.Replace(" ", "▁")]
    if not isinstance(splitter, splitters.Metaspace):
        tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.pre_tokenizer = splitter
    return _finished(tokenizer, True, **flags)


def save_model(folder, kind="llama", tokenizer=None, **settings):
    """With the default initialisation, attention is so even that a wrong rope hardly shows."""
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 32}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
    tokenizer = tokenizer or byte_level()
    tokens = {"vocab_size": tokenizer.get_vocab_size() + 3, "pad_token_id": None}
    tokens |= {
        f"{x}_token_id": tokenizer.token_to_id(t) for x, t in [("bos", "<s>"), ("eos", "</s>")]
    }
    settings = sizes | tokens | {"initializer_range": 0.15} | settings
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.data += 0.3 * torch.randn_like(weight)
    model.save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def load(folder, **options):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", output_loading_info=True, **options
    )
    assert not any(report.values()), report
    return model


def distance(folder, ids, logits):
    """From the logits that transformers gives after these ids."""
    with torch.no_grad():
        wanted = load(folder, dtype="float32")(torch.tensor(ids)[None]).logits[0, -1].numpy()
    return np.linalg.norm(logits - wanted) / np.linalg.norm(wanted)


def edit_json(file, **changed):
    """A key that is set to `...` goes."""
    document = (json.loads(file.read_text()) if file.exists() else {}) | changed
    file.write_text(json.dumps({key: value for key, value in document.items() if value is not ...}))
