"""The objects of a training state that are no containers, each as plain values under a case.

Only the classes in this table are ever made again, so a checkpoint cannot name code to run.
"""

from __future__ import annotations

import importlib
import json
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from ptreecli.arrays.deferred import np
from ptreecli.errors import FormatError
from ptreecli.tree.cursor import Case
from ptreecli.tree.nodes import reports_of


class Form(NamedTuple):
    """`take(object)` gives its plain values, and `make(cls, values)` gives the object."""

    tag: str  # The class, by its public name.
    take: Callable[[Any], Any]
    make: Callable[[Any, Any], Any] = lambda cls, value: cls(value)

    def loaded_class(self) -> Any:
        module, _, name = self.tag.rpartition(".")
        return getattr(sys.modules.get(module), name, None)

    def made(self, value: Any, cls: Any = None) -> Any:
        """PyTorch's objects stay plain values in a program that does without it."""
        if cls is None and not self.tag.startswith("torch."):
            importlib.import_module(self.tag.rpartition(".")[0])
        cls = cls or self.loaded_class()
        try:
            return value if cls is None else self.make(cls, value)
        except Exception as error:
            raise FormatError(f"these are not the values of a {self.tag} ({error})") from None


def _text(state: Any) -> str:
    """Not every format has room for the 128-bit integers of a generator."""
    return json.dumps(state, default=lambda array: array.tolist())


def _numpy_state(generator: Any) -> str:
    bits = generator.bit_generator
    return _text([bits.state, getattr(bits.seed_seq, "state", {"entropy": 0})])


def _numpy_generator(cls: Any, text: str) -> Any:
    state, seeds = json.loads(text)
    kinds = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}
    if seeds.get("pool_size", 0) > 1024:
        raise ValueError("its pool is too large")
    bits = kinds[state["bit_generator"]](np.random.SeedSequence(**seeds))  # What `spawn` uses.
    bits.state = state
    return cls(bits)


def _numpy_random_state(cls: Any, text: str) -> Any:
    (generator := cls()).set_state(json.loads(text))
    return generator


def _python_generator(cls: Any, text: str) -> Any:
    version, words, gauss = json.loads(text)
    (generator := cls()).setstate((version, tuple(words), gauss))
    return generator


def _torch_state(generator: Any) -> str:
    return f"{generator.device} {bytes(generator.get_state().tolist()).hex()}"


def _torch_generator(cls: Any, text: str) -> Any:
    device, state = text.split()
    return cls(device).set_state(sys.modules["torch"].ByteTensor([*bytes.fromhex(state)]))


def _torch_dtype(cls: Any, name: str) -> Any:
    return {key: x for key, x in vars(sys.modules["torch"]).items() if isinstance(x, cls)}[name]


_NAMESPACE = (lambda x: dict(vars(x)), lambda cls, members: cls(**members))
_SET = (lambda x: {"items": sorted(x, key=repr)}, lambda cls, parts: cls(parts["items"]))
_FORMS = (
    Form("argparse.Namespace", *_NAMESPACE),
    Form("types.SimpleNamespace", *_NAMESPACE),
    Form("builtins.set", *_SET),
    Form("builtins.frozenset", *_SET),
    Form(
        "collections.deque",
        lambda x: {"items": list(x), "maxlen": x.maxlen},
        lambda cls, parts: cls(parts["items"], parts.get("maxlen")),
    ),
    Form("pathlib.Path", str),
    Form("pathlib.PurePath", str),
    Form("random.Random", lambda x: _text(x.getstate()), _python_generator),
    Form("numpy.random.Generator", _numpy_state, _numpy_generator),
    Form("numpy.random.RandomState", lambda x: _text(x.get_state()), _numpy_random_state),
    Form("numpy.dtype", str, lambda _, name: np.dtype(name)),
    Form("torch.Generator", _torch_state, _torch_generator),
    Form("torch.dtype", lambda x: str(x).removeprefix("torch."), _torch_dtype),
    Form("torch.device", str),
)
_BY_CASE = {Case(form.tag): form for form in _FORMS}


def form_of(x: Any) -> Form | None:
    return next((form for form in _FORMS if isinstance(x, form.loaded_class() or ())), None)


def stored_form(node: Any) -> Form | None:
    """That of the object which a node of a stored tree stands for."""
    reports: Any = reports_of(node)
    return _BY_CASE.get(reports[-1]) if reports else None
