"""The folder that `--lora` writes can be served: it has the tokenizer, class and labels too."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.arithmetic.models import (
    SIZES,
    TOKENS,
    llama,
    loaded,
    saved,
    tokenizer,
    trained,
    with_adapter,
)
from tests.support import FIXTURES

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
CAUSAL, AutoTokenizer = transformers.AutoModelForCausalLM, transformers.AutoTokenizer


@pytest.fixture
def fold(ptree, tmp_path):
    """An ordinary fold has nothing to remark."""

    def run(base, adapter, *options):
        out = tmp_path / "out"
        assert ptree("merge", base, "--lora", adapter, "-o", out, *options).err == ""
        return out

    return run


@pytest.fixture
def base(tmp_path):
    return saved(tmp_path / "base", llama(), tokenizer())


def assert_same_logits(folder, theirs, cls=CAUSAL):
    torch.testing.assert_close(loaded(cls, folder)(TOKENS).logits, theirs(TOKENS).logits)


@pytest.mark.parametrize("name", ["lora_added_tokens", "lora_grown_vocabulary", "lora_moe_experts"])
def test_adapters_from_the_field_give_their_logits(fold, name):
    case = FIXTURES / "reports" / name
    wanted = load_file(case / "expected.safetensors")
    model = loaded(CAUSAL, fold(case / "base", case / "adapter"))
    torch.testing.assert_close(model(wanted["input_ids"]).logits, wanted["logits"])


@pytest.mark.parametrize("file", ["", "adapter_model.safetensors"])
def test_the_adapters_tokenizer_template_and_end_token_come_along(fold, base, tmp_path, file):
    (base / "special_tokens_map.json").write_text('{"eos_token": "</s>"}')
    (model := llama()).resize_token_embeddings(41, mean_resizing=False)
    adapter = trained(model, tmp_path / "adapter", save_embedding_layers=True)
    template = "{{ messages[0].content }} <end>"
    saved(adapter, tokenizer(added=["<end>"], eos_token="<end>", chat_template=template))
    (adapter / "training_args.bin").write_text("x")
    out = fold(base, adapter / file)
    ours = AutoTokenizer.from_pretrained(out)
    assert ours.apply_chat_template([{"role": "user", "content": "w0"}])["input_ids"] == [3, 40]
    assert ours.eos_token_id == 40
    assert loaded(CAUSAL, out).generation_config.eos_token_id == [40, 2]
    assert_same_logits(out, with_adapter(model, adapter))


def test_a_template_in_the_adapters_settings_replaces_the_bases_file(fold, base, tmp_path):
    (base / "chat_template.jinja").write_text("old")
    adapter = trained(llama(), tmp_path / "adapter")
    tokenizer(chat_template="new").save_pretrained(adapter, save_jinja_files=False)
    transformers.GenerationConfig(max_new_tokens=7).save_pretrained(adapter)
    out = fold(base, adapter)
    assert AutoTokenizer.from_pretrained(out).chat_template == "new"
    assert loaded(CAUSAL, out).generation_config.max_new_tokens == 7


def test_an_adapters_folder_supplies_only_its_tokenizer(ptree, base, tmp_path):
    adapter = saved(trained(llama(), tmp_path / "adapter"), tokenizer(chat_template="new"))
    ptree("convert", base, out := tmp_path / "out", "--to", "safetensors", "--config-from", adapter)
    assert not list(out.glob("adapter*"))
    assert AutoTokenizer.from_pretrained(out).chat_template == "new"
    assert_same_logits(out, llama())


BOTH = ["embed_tokens", "lm_head"]
EMBEDDINGS = {
    "on the embedding": {"target_modules": ["embed_tokens"]},
    "on the head": {"target_modules": ["lm_head"]},
    "on both": {"target_modules": BOTH},
    "both saved": {"modules_to_save": BOTH},
    "head saved": {"modules_to_save": ["lm_head"]},
    "saved and kept tied": {"modules_to_save": BOTH, "ensure_weight_tying": True},
    "some tokens": {"trainable_token_indices": [41, 4]},
    "some tokens of the head": {"trainable_token_indices": {"lm_head": [4]}},
    "other tokens of each": {"trainable_token_indices": {"embed_tokens": [5], "lm_head": [4, 41]}},
}


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("case", EMBEDDINGS)
def test_a_grown_vocabulary_gives_the_unmerged_adapters_logits(fold, tmp_path, case, is_tied):
    base = saved(tmp_path / "base", model := llama(tie_word_embeddings=is_tied))
    model.resize_token_embeddings(42)  # New rows are the mean of the old, to within about 1e-6.
    adapter = trained(model, tmp_path / "adapter", save_embedding_layers=True, **EMBEDDINGS[case])
    out = fold(base, adapter)
    assert_same_logits(out, with_adapter(model, adapter))
    stays_tied = is_tied and case in ("saved and kept tied", "some tokens")
    assert json.loads((out / "config.json").read_text())["tie_word_embeddings"] == stays_tied


def test_new_tokens_get_rows_although_no_embedding_was_saved(fold, base, tmp_path):
    (model := llama()).resize_token_embeddings(43)
    options = {"trainable_token_indices": {"lm_head": [41]}, "save_embedding_layers": False}
    adapter = trained(model, tmp_path / "adapter", **options)
    saved(adapter, tokenizer(added=["<a>", "<b>", "<c>"]))
    assert_same_logits(fold(base, adapter), with_adapter(model, adapter))


def test_a_saved_head_replaces_the_one_that_is_stored_under_another_name(fold, tmp_path):
    model = transformers.GPTNeoXForCausalLM(
        transformers.GPTNeoXConfig(**SIZES, num_hidden_layers=1)
    )
    options = {"target_modules": ["dense"], "modules_to_save": ["lm_head"]}
    adapter = trained(model, tmp_path / "adapter", **options)
    out = fold(base := saved(tmp_path / "base", model), adapter)
    assert_same_logits(out, with_adapter(model, adapter))
    assert (
        load_file(out / "model.safetensors").keys() == load_file(base / "model.safetensors").keys()
    )


def bert(cls, **options):
    return getattr(transformers, cls)(
        transformers.BertConfig(**SIZES, num_hidden_layers=1, **options)
    )


@pytest.mark.parametrize(
    ("make", "kind", "task"),
    [
        (llama, "Sequence", "SEQ_CLS"),
        (lambda: llama(tie_word_embeddings=True), "Token", "TOKEN_CLS"),
        (lambda: bert("BertModel"), "Sequence", "SEQ_CLS"),
        (lambda: bert("BertForPreTraining"), "Sequence", None),
        (lambda: bert("BertForMaskedLM"), "Token", "TOKEN_CLS"),
        (lambda: bert("BertForSequenceClassification", num_labels=5), "Sequence", "SEQ_CLS"),
    ],
)
def test_an_adapter_for_another_task_loads_with_its_class(fold, tmp_path, make, kind, task):
    base, cls = saved(tmp_path / "base", make()), f"AutoModelFor{kind}Classification"
    cls = getattr(transformers, cls)
    model = cls.from_pretrained(base, num_labels=3, ignore_mismatched_sizes=True)
    options = {"task_type": task, "modules_to_save": None if task else ["classifier"]}
    adapter = trained(
        model, tmp_path / "a", target_modules=["q_proj", "query"], bias="all", **options
    )
    out = fold(base, adapter)
    assert_same_logits(out, with_adapter(model, adapter), cls)
    assert loaded(cls, out).config.architectures == [type(model).__name__]
    assert load_file(out / "model.safetensors").keys() == model.state_dict().keys()


def test_a_pooler_that_neither_the_base_nor_the_adapter_holds_is_refused(ptree, tmp_path):
    base, out = saved(tmp_path / "base", bert("BertForMaskedLM")), tmp_path / "out"
    model = transformers.BertForSequenceClassification.from_pretrained(base)
    adapter = trained(model, tmp_path / "adapter", target_modules=["query"], task_type="SEQ_CLS")
    assert "pooler" in ptree("merge", base, "--lora", adapter, "-o", out, status=2).err


def test_labels_have_the_names_of_a_config_beside_the_adapter(fold, base, tmp_path):
    cls, names = transformers.AutoModelForSequenceClassification, {0: "no", 1: "yes"}
    model = cls.from_pretrained(base, id2label=names)
    adapter = saved(trained(model, tmp_path / "adapter", task_type="SEQ_CLS"), model.config)
    assert loaded(cls, fold(base, adapter)).config.id2label == names


def test_a_step_chooses_among_the_adapters_of_a_run(ptree, base, tmp_path):
    run, history = tmp_path / "run", []
    for step, loss in {1: 2.0, 2: 1.0, 3: 1.5}.items():
        history.append({"step": step, "eval_loss": loss})
        state = json.dumps({"global_step": step, "log_history": history})
        (trained(llama(), run / f"checkpoint-{step}", step) / "trainer_state.json").write_text(
            state
        )
    said = ptree(
        "merge", base, "--lora", run, "--step", "min:eval_loss", "-o", tmp_path / "out"
    ).err
    assert "checkpoint-2" in said and "left out" not in said
    assert_same_logits(tmp_path / "out", with_adapter(llama(), run / "checkpoint-2"))


@pytest.mark.remedy("adapter-beside")
def test_an_adapter_is_applied_neither_twice_nor_not_at_all(ptree, refused, fold, base, tmp_path):
    adapter, out = trained(llama(), tmp_path / "adapter"), tmp_path / "out"
    into_itself = ("merge", base, "--lora", adapter, "-o", adapter, "--force")
    assert "another folder" in refused("adapter-beside", adapter / "config.json", *into_itself)
    assert "--lora" in refused("adapter-beside", out, "merge", base, adapter, "-o", out)
    assert_same_logits(fold(base, adapter), with_adapter(llama(), adapter))
    shutil.copytree(adapter, base, dirs_exist_ok=True)
    ptree("merge", base, "--lora", adapter, "-o", tmp_path / "once")
    assert_same_logits(tmp_path / "once", with_adapter(llama(), adapter))


@pytest.mark.remedy("adapters-overlap")
def test_two_adapters_that_each_bring_a_head_are_merged_as_models(ptree, refused, base, tmp_path):
    a, b = (trained(llama(), tmp_path / str(n), n, modules_to_save=["lm_head"]) for n in (1, 2))
    out = tmp_path / "out"
    refused("adapters-overlap", out, "merge", base, "--lora", a, "--lora", b, "-o", out)
    for each in (a, b):
        ptree("merge", base, "--lora", each, "-o", f"{each}m")
    ptree("merge", f"{a}m", f"{b}m", "--average", "-o", out)
    heads = [with_adapter(llama(), each).merge_and_unload().lm_head.weight for each in (a, b)]
    torch.testing.assert_close(loaded(CAUSAL, out).lm_head.weight, sum(heads) / 2)
