"""A classifier is tuned from a base with another head, so its own head has no task vector."""

from __future__ import annotations

from collections.abc import Sequence

from ptreecli.editing.arithmetic.methods import Method, merged_array
from ptreecli.formats.contents import Contents
from ptreecli.formats.folder.config import read_config, with_config
from ptreecli.models.architectures import Architecture, Tensor, architecture, is_in_layer
from ptreecli.models.tokenizer import GENERATION_CONFIG
from ptreecli.tree import surgery
from ptreecli.tree.paths import Path

_OF_THE_HEAD = ("architectures", "id2label", "label2id", "num_labels", "problem_type")


def with_tuned_head(
    base: Contents, tuned: Sequence[Contents], weights: Sequence[float]
) -> list[Contents]:
    """The base and the others, all with the mean of the new heads, which every method then keeps.
    Heads for different tasks stay as they are, and so conflict."""
    configs = [read_config(each) or {} for each in tuned]
    old, new = architecture(read_config(base)), architecture(configs[0])
    tasks = {(architecture(each), str(_labels(each))) for each in configs}
    if not (old and new and old.model_type == new.model_type) or len(tasks) > 1:
        return [base, *tuned]
    ours, *theirs = (dict(each.arrays) for each in (base, *tuned))
    known = _outside_layers(new, tuned[0])
    if len(known) < len(_outside_layers(new, tuned[0].unedited)):
        return [base, *tuned]  # The user has left the head out.
    mean, head = Method("average", [max(x, 0) if max(weights) > 0 else 1 for x in weights]), {}
    for path, tensor in known.items():
        shapes = {each[path].shape if path in each else None for each in theirs}
        if path in ours:
            is_body = tensor.loaded.startswith(f"{new.prefix}.") or new.name == new.tasks.get(
                "base"
            )
            is_new = ours[path].shape not in shapes and not is_body
        else:
            is_new = old is not new and not tensor.tied_to
        is_weight = theirs[0][path].element.is_weight and tensor.vocabulary_axis is None
        if is_new and is_weight and len(shapes) == 1:
            head[path] = merged_array(mean, path, [each[path] for each in theirs])
    classes = filter(None, map(old.as_class, old.row["classes"]))
    spare = {path for each in classes for path in _outside_layers(each, base)}
    spare -= {*_outside_layers(new, base), *[path for each in theirs for path in each]}
    if not (head or spare):
        return [base, *tuned]

    def refitted(contents: Contents) -> Contents:
        config = {k: x for k, x in (read_config(contents) or {}).items() if k not in _OF_THE_HEAD}
        config |= {k: x for k, x in configs[0].items() if k in (*_OF_THE_HEAD, "pad_token_id")}
        gone = [path for path, _ in contents.arrays if path in spare or path in head]
        tree = surgery.graft_all(surgery.remove(contents.tree, gone), head.items())
        unused = {GENERATION_CONFIG} - tuned[0].files.keys()
        return (
            with_config(contents, config).with_files({}, unused).replace(tree=tree, original=None)
        )

    # Layers that the user has dropped are still to be followed, so the original changes too.
    base = refitted(base).replace(original=refitted(base.unedited))
    trees = [surgery.graft_all(each.tree, head.items(), replace=True) for each in tuned]
    return [base, *[each.with_tree(tree) for each, tree in zip(tuned, trees, strict=True)]]


def _labels(config: dict[str, object]) -> object:
    labels = config.get("id2label")
    return sorted(labels.items()) if isinstance(labels, dict) else labels


def _outside_layers(model: Architecture, contents: Contents) -> dict[Path, Tensor]:
    """ResNet numbers the parts of its classifier, which are no layers."""
    paths = [x for x, _ in contents.arrays if x.keys[0] == "classifier" or not is_in_layer(str(x))]
    return {path: tensor for path in paths if (tensor := model.tensor(str(path)))}
