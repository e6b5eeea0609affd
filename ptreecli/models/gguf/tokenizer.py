"""llama.cpp's keys for a tokenizer, from the structure of `tokenizer.json`."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ptreecli.errors import UsageError
from ptreecli.formats.common.documents import parsing
from ptreecli.formats.contents import Contents
from ptreecli.formats.folder.config import Config, read_config
from ptreecli.formats.gguf.scheme import gguf_package
from ptreecli.models.gguf.model import differs
from ptreecli.models.tokenizer import GENERATION_CONFIG, Tokenizer

FILE, PREFIX = "tokenizer.json", "tokenizer.ggml."
_SPACE = "▁"

# llama.cpp has its splitting expressions compiled in, each under a name.
_SUFFIX, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_SIGNS, _BLANKS = r"| ?[^\s\p{L}\p{N}]+[\r\n]*", r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"
_SLASHED = r"| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _BLANKS
_LLAMA3 = rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}{_SIGNS}{_BLANKS}"
_SPLITTERS = {  # By their steps, and by whether a word that is a token skips the merges.
    (("gpt-2",), False): "gpt-2",
    (("digits", "gpt-2"), False): "smollm",
    ((_LLAMA3,), True): "llama-bpe",
    ((_LLAMA3,), False): "dbrx",
    ((_LLAMA3.replace("{1,3}", ""),), False): "qwen2",
}
# llama.cpp's expressions for these know only the cases of A to Z, and no marks.
_APPROXIMATE: dict[object, str] = {
    (("|".join(_CASED) + r"|\p{N}" + _SLASHED,), True): "tekken",
    (("|".join(f"{x}{_SUFFIX}?" for x in _CASED) + r"|\p{N}{1,3}" + _SLASHED,), False): "gpt-4o",
}
# llama.cpp stops at these whatever the file says.
_KNOWN_ENDS = {"<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>"}
_KNOWN_ENDS |= {"<|end|>", "<end_of_turn>"}
_UNSTRIPPED = {"<unk>", "<s>", "<|endoftext|>"}  # In a model that is named Phi-3.
_SPACES_ALIKE = (
    "llama.cpp adds a space both at the start and after each added token, or never: it has no "
    "prepend_scheme"
)
_CHOOSE_PREFIX = (
    f"Choose with `config` {PREFIX}add_space_prefix=false, which is exact for chats that begin "
    "with an added token, or =true, for text without any."
)


class TokenizerKeys:
    """`chosen` has the keys that the user has set, so that no doubt is raised about them."""

    def __init__(self, contents: Contents, config: Config, chosen: Mapping[str, Any]) -> None:
        self._tokenizer = Tokenizer(contents)
        if not self._tokenizer.document:
            hint = "Take it from the base model with `config_from`, or have transformers save it."
            raise UsageError(f"llama.cpp needs the tokenizer, and there is no {FILE}", hint=hint)
        self._document, self._chosen = self._tokenizer.document, chosen
        self._configs = [config, read_config(contents, GENERATION_CONFIG) or {}]
        self._rows: int = config["vocab_size"]
        self.beyond: list[str] = []
        """Added tokens for which the model has no row."""
        self.strips_like_phi3 = False

    def keys(self) -> dict[str, Any]:
        with parsing(FILE, "tokenizer"):
            model = self._document["model"]
            if "merges" not in model:
                message = f"ptree writes BPE tokenizers to GGUF, and this is {model.get('type')}"
                raise UsageError(message)
            for setting in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
                if model.get(setting):
                    differs(f"llama.cpp's BPE has no {setting}")
            keys = self._vocabulary(model)
            keys |= self._sentencepiece(model) if model.get("byte_fallback") else self._bytes(model)
            keys |= self._special_ids()
        return {PREFIX + key: value for key, value in keys.items()} | self._templates()

    def _vocabulary(self, model: Config) -> dict[str, Any]:
        kind, vocab = gguf_package().TokenType, model["vocab"]
        is_pieces = model.get("byte_fallback")
        if max(vocab.values()) >= self._rows:
            message = f"has {max(vocab.values()) + 1:,} tokens, and the model only {self._rows:,}"
            raise UsageError(message, hint="Bring the model's own with `config_from`.")
        tokens: list[str] = [""] * self._rows
        for token, number in vocab.items():
            tokens[number] = token
        types = [kind.NORMAL.value] * self._rows
        for byte in range(256) if is_pieces else ():
            if (number := vocab.get(f"<0x{byte:02X}>")) is not None:
                types[number] = kind.BYTE.value
        added = self._tokenizer.added.values()
        self.beyond = [each["content"] for each in added if each["id"] >= self._rows]
        self._added = [each for each in added if each["id"] < self._rows]
        for each in self._added:
            tokens[each["id"]] = text = each["content"]
            if text == model.get("unk_token"):
                types[each["id"]] = kind.UNKNOWN.value
            elif each["special"] or re.fullmatch(r"<\|.*\|>", text):
                types[each["id"]] = kind.CONTROL.value
            elif not (is_pieces and _SPACE in text and text in vocab):  # Merges make those.
                types[each["id"]] = kind.USER_DEFINED.value
        for number in [number for number, token in enumerate(tokens) if not token]:
            tokens[number], types[number] = f"[PAD{number}]", kind.UNUSED.value
        self._tokens = tokens
        self._check_added()
        return {"tokens": tokens, "token_type": types}

    def _check_added(self) -> None:
        texts = {each["content"] for each in self._added}
        stripping = {each["content"] for each in self._added if each.get("rstrip")}
        self.strips_like_phi3 = stripping == texts - _UNSTRIPPED and texts > {*_UNSTRIPPED, "</s>"}
        flags = ["lstrip", "single_word", *["rstrip"] * (not self.strips_like_phi3)]
        if any(step["type"] == "Prepend" for step in self._steps("normalizer")):
            flags.append("normalized")  # Such a token is then found only after a space.
        for each in self._added:
            for flag in filter(each.get, flags):
                hint = f"Set it to false in {FILE}, if the model can do without."
                differs(f"llama.cpp ignores {flag!r} of the added token {each['content']!r}", hint)

    def _steps(self, stage: str) -> list[Config]:
        def flat(step: Config) -> Iterator[Config]:
            if step["type"] != "Sequence":
                yield step
            for inner in step.get("normalizers") or step.get("pretokenizers") or ():
                yield from flat(inner)
            yield from step.get("processors") or ()

        return [*flat(self._document[stage])] if self._document.get(stage) else []

    def _bytes(self, model: Config) -> dict[str, Any]:
        steps = self._steps("pre_tokenizer")
        if not steps or steps[-1]["type"] != "ByteLevel":
            raise UsageError("llama.cpp's BPE works on bytes, and this one has no such step")
        # llama.cpp normalises nothing, but nearly all text is in NFC already.
        for step in [step for step in self._steps("normalizer") if step["type"] != "NFC"]:
            differs(f"llama.cpp has no {step['type']} normalizer")
        splitting = tuple(filter(None, map(_splitting, steps)))
        name = _SPLITTERS.get(kind := (splitting, bool(model.get("ignore_merges"))))
        is_open = not name and PREFIX + "pre" not in self._chosen
        if is_open and (name := _APPROXIMATE.get(kind)):
            message = (
                f"llama.cpp's {name} splitter cuts some words with letters beyond ASCII otherwise"
            )
            differs(message, f"It is the nearest: accept it with `config` {PREFIX}pre={name}.")
        elif is_open:
            hint = f"If llama.cpp has a name for it, give that: `config` {PREFIX}pre=NAME."
            differs(f"ptree does not know the pre_tokenizer {' then '.join(splitting)}", hint)
        merges = [each if isinstance(each, str) else " ".join(each) for each in model["merges"]]
        return {"model": "gpt2", "pre": name or "default", "merges": merges}

    def _sentencepiece(self, model: Config) -> dict[str, Any]:
        """llama.cpp merges the pair that makes the token with the best score."""
        prepend, has_prefix = {"type": "Prepend", "prepend": _SPACE}, False
        for step in self._steps("normalizer") + self._steps("pre_tokenizer"):
            is_of_spaces = step.get("pattern") == {"String": " "}
            marks_spaces = step["type"] == "Replace" and step["content"] == _SPACE
            if step == prepend:
                has_prefix = True
            elif step["type"] == "Metaspace" and not step.get("split", True):
                has_prefix = step["prepend_scheme"] != "never"
                if has_prefix and PREFIX + "add_space_prefix" not in self._chosen:
                    differs(f"{_SPACES_ALIKE} {step['prepend_scheme']!r}", _CHOOSE_PREFIX)
            elif not (is_of_spaces and (marks_spaces or step["type"] == "Split")):
                differs(f"llama.cpp's SentencePiece has no step {json.dumps(step):.200}")
        vocab, merges = model["vocab"], model["merges"]
        scores = [-float(len(merges))] * self._rows
        for rank, pair in reversed([*enumerate(merges)]):
            token = "".join(pair.split(" ") if isinstance(pair, str) else pair)
            scores[vocab[token]] = -float(rank)
        keys = {"scores": scores, "add_space_prefix": has_prefix}
        return {"model": "llama", "pre": "default", **keys}

    def _special_ids(self) -> dict[str, Any]:
        ids: dict[str, int] = {}
        for key, role in ("bos", "bos"), ("unknown", "unk"), ("padding", "pad"):
            ids |= {f"{key}_token_id": number for number in self._ids(role)[:1]}
        ends = self._ids("eos")
        others = sorted(ends[1:], key=lambda number: self._tokens[number] in _KNOWN_ENDS)
        slots = ["eos_token_id", "eot_token_id", "eom_token_id"]
        ids |= dict(zip(slots, ends[:1] + others, strict=False))
        if lost := [self._tokens[n] for n in others[2:] if self._tokens[n] not in _KNOWN_ENDS]:
            hint = "List fewer as eos_token_id, and give llama.cpp the rest as stop strings."
            differs(f"GGUF has room for three end tokens, and not for {', '.join(lost)}", hint)
        if ends:  # Or llama.cpp takes an ordinary token for it.
            ids.setdefault("bos_token_id", ends[0])
        before, after = self._framing()
        if before[1:] or after[1:] or after not in ([], ends[:1]):
            differs("llama.cpp puts at most one token before a text, and the end token after it")
        if before:
            ids["bos_token_id"] = before[0]
        return ids | {"add_bos_token": bool(before), "add_eos_token": bool(after)}

    def _ids(self, role: str) -> list[int]:
        """The tokenizer's own token for this role, and then those of the configs."""
        token = self._tokenizer.special(role)
        found: list[Any] = [self._tokens.index(token)] if token and token in self._tokens else []
        for stated in [config.get(f"{role}_token_id") for config in self._configs]:
            found += stated if isinstance(stated, list) else [stated]
        return [n for n in dict.fromkeys(found) if type(n) is int and 0 <= n < self._rows]

    def _framing(self) -> tuple[list[int], list[int]]:
        """The tokens that are put before a text, and after it."""
        sides: list[list[int]] = [[], []]
        for step in self._steps("post_processor"):
            if step["type"] not in ("ByteLevel", "TemplateProcessing"):
                differs(f"llama.cpp has no post_processor {step['type']}")
            side = 0
            for piece in step.get("single", ()):
                if "Sequence" in piece:
                    side = 1
                else:
                    sides[side] += step["special_tokens"][piece["SpecialToken"]["id"]]["ids"]
        return sides[0], sides[1]

    def _templates(self) -> dict[str, Any]:
        named = dict(self._tokenizer.templates)
        keys: dict[str, Any] = {f"tokenizer.chat_template.{n}": text for n, text in named.items()}
        if named.pop("default", None) is not None:
            keys["tokenizer.chat_template"] = keys.pop("tokenizer.chat_template.default")
        return keys | ({"tokenizer.chat_templates": [*named]} if named else {})


def _splitting(step: Config) -> str:
    """What one step of a pre-tokenizer splits by."""
    if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
        return "gpt-2" if step.get("use_regex", True) else ""
    if step == {"type": "Digits", "individual_digits": True}:
        return "digits"
    way = step.get("behavior"), step.get("invert")
    keeps_matches = way in [("Isolated", False), ("Removed", True)]
    return str((keeps_matches and step["pattern"].get("Regex")) or json.dumps(step))
