"""Task vectors of fine-tunes whose head the base does not have."""

import copy

import pytest
import torch
import transformers

from tests.arithmetic.models import SIZES, TOKENS, llama, loaded, saved

BERT = transformers.BertConfig(**SIZES, num_hidden_layers=2)
VIT = transformers.ViTConfig(**SIZES, num_hidden_layers=1, image_size=16, num_labels=7)
RESNET = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], num_labels=7)
CASES = {
    "resnet": (
        lambda: transformers.ResNetForImageClassification(RESNET),
        "ResNetForImageClassification",
    ),
    "ner": (lambda: transformers.BertForPreTraining(BERT), "BertForTokenClassification"),
    "pooler": (lambda: transformers.BertForMaskedLM(BERT), "BertForSequenceClassification"),
    "bare": (lambda: transformers.BertModel(BERT), "BertForSequenceClassification"),
    "masked": (lambda: transformers.BertForPreTraining(BERT), "BertForMaskedLM"),
    "reward": (llama, "LlamaForSequenceClassification"),
    "classes": (lambda: transformers.ViTForImageClassification(VIT), "ViTForImageClassification"),
}


def tunes(tmp_path, case, labels=("xyz", "xyz")):
    """The base's folder, a model as training starts it, and two that are 0.1 and 0.3 above that."""
    make, name = CASES[case]
    base, folders = saved(tmp_path / "base", make()), []
    kind = getattr(transformers, name)
    start = kind.from_pretrained(base, num_labels=3, ignore_mismatched_sizes=True).eval()
    for change, names in zip((0.1, 0.3), labels, strict=True):
        tuned = copy.deepcopy(start)
        tuned.config.id2label = dict(enumerate(names))
        for weight in tuned.parameters():
            weight.data += change
        folders.append(saved(tmp_path / f"by{change}", tuned))
    return base, start, folders


@pytest.mark.parametrize("case", CASES)
def test_a_new_head_is_averaged_and_the_body_merged(ptree, tmp_path, case):
    base, start, folders = tunes(tmp_path, case)
    said = ptree("merge", *folders, "--method=task", "--base", base, "-o", tmp_path / "out")
    merged = loaded(type(start), tmp_path / "out")
    new = ("classifier", "score", *["bert.pooler"] * (case == "pooler"))
    wanted = {n: x + (0.2 if n.startswith(new) else 0.4) for n, x in start.named_parameters()}
    torch.testing.assert_close(dict(merged.named_parameters()), wanted)
    assert merged.config.architectures == [type(start).__name__]
    assert merged.config.id2label == dict(enumerate("xyz")) and not said.err


def test_the_config_still_follows_layers_that_are_dropped(ptree, tmp_path):
    base, start, folders = tunes(tmp_path, "ner")
    options = "--method=ties", "--base", base, "--drop=**.layer.1", "-o", tmp_path / "out"
    ptree("merge", *folders, *options)
    merged = loaded(type(start), tmp_path / "out")
    assert merged.config.num_hidden_layers == 1 and merged(TOKENS).logits.shape[-1] == 3
    torch.testing.assert_close(merged.classifier.weight, start.classifier.weight + 0.2)


def test_heads_for_different_tasks_still_conflict(ptree, tmp_path):
    base, _, folders = tunes(tmp_path, "ner", ("xyz", "abc"))
    options = "--method=task", "--base", base, "-o", tmp_path / "out"
    assert "classifier.weight" in ptree("merge", *folders, *options, status=1).err
