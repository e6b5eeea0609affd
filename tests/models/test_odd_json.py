"""Configs and indexes are untrusted: whatever they hold, ptree answers with its own messages."""

import json
import shutil

from hypothesis import given, strategies as st

from tests.models.samples import filled
from tests.models.test_config import ARRAYS, CONFIG

KEYS = st.sampled_from(
    [*CONFIG, "text_config", "layer_types", "transformers_weights", "path", "unet", "weight_map"]
)
SCALARS = st.sampled_from([None, True, -1, 2, 10, 1.5, "", "unet", "float32", "../x.safetensors"])
VALUES = st.recursive(
    SCALARS, lambda each: st.lists(each, max_size=2) | st.dictionaries(KEYS, each)
)
FILES = ("config.json", "model_index.json", "modules.json", "model.safetensors.index.json")


@given(
    name=st.sampled_from(FILES),
    value=VALUES | st.dictionaries(KEYS, VALUES, max_size=3).map(lambda more: CONFIG | more),
    has_root=st.booleans(),
)
def test_no_document_is_a_bug(ptree, tmp_path, name, value, has_root):
    shutil.rmtree(tmp_path)
    files = {"unet/model.safetensors": ARRAYS, "config.json": CONFIG}
    files |= {"model.safetensors": ARRAYS} if has_root else {}
    folder = filled(tmp_path / "in", files | {name: json.dumps(value)})
    edits = ("--cast", "f16", "--drop", "**.layers.1", "--config", "text_config.vocab_size=3")
    assert ptree("validate", folder, status=None).status in (0, 1, 2)
    for _ in range(2):
        arguments = (folder, tmp_path / "out", "--to", "safetensors", "--force", *edits)
        assert ptree("convert", *arguments, status=None).status in (0, 2)
