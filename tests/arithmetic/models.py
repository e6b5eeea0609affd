"""Tiny random models of transformers, with adapters and tokenizers."""

import copy

import peft
import tokenizers
import torch
import transformers

SIZES = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
TOKENS = torch.arange(3, 12)[None]


def llama(**options):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SIZES | {"num_hidden_layers": 2} | options)
    return transformers.LlamaForCausalLM(config).eval()


def gpt2():
    torch.manual_seed(0)
    ids = {"bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(vocab_size=40, n_embd=16, n_layer=1, n_head=2, **ids)
    return transformers.GPT2LMHeadModel(config).eval()


def loaded(cls, folder):
    """With no key missing, unexpected or of another shape."""
    model, report = cls.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model.eval()


def trained(base, folder, seed=1, **options):
    """Saves an adapter, all of whose tensors have moved."""
    saving = {"save_embedding_layers": options.pop("save_embedding_layers", "auto")}
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": ["q_proj"]} | options)
    model = peft.get_peft_model(copy.deepcopy(base), config)
    torch.manual_seed(seed)
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
    model.save_pretrained(folder, **saving)
    return folder


def with_adapter(base, folder):
    return peft.PeftModel.from_pretrained(copy.deepcopy(base), folder).eval()


WORDS = ["<unk>", "<s>", "</s>", *[f"w{n}" for n in range(37)]]


def tokenizer(words=WORDS, added=(), **options):
    model = tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>")
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(list(added))
    options = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"} | options
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **options)


def saved(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return folder
