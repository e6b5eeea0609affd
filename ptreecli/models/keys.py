"""A config's values by their dotted paths, as its loader sees them."""

from __future__ import annotations

from typing import Any

from ptreecli.formats.folder.config import Config
from ptreecli.models.architectures import architecture

_TEXT = "text_config."


class Keys:
    """A view of `config`, which `set` edits."""

    def __init__(self, config: Config) -> None:
        self.config, self.architecture = config, architecture(config)
        self.defaults = self.architecture.defaults if self.architecture else {}
        # Older configs of images and text have the text's keys at the top.
        self._is_flat = "hidden_size" in config and not isinstance(config.get(_TEXT[:-1]), dict)

    def spelled(self, path: str) -> str:
        """As this config has it, and as a user would set it."""
        path = path.removeprefix("$")
        return path.removeprefix(_TEXT) if self._is_flat else path

    def stated(self, path: str, default: Any = None) -> Any:
        node: Any = self.config
        for key in self.spelled(path).split("."):
            node = {str(n): x for n, x in enumerate(node)} if isinstance(node, list) else node
            if not isinstance(node, dict) or key not in node:
                return default
            node = node[key]
        return node

    def get(self, path: str) -> Any:
        return self.stated(path, self.defaults.get(path.removeprefix("$")))

    def set(self, path: str, value: Any) -> None:
        """A copy of the text's key at the top of the config is kept the same."""
        path, old = self.spelled(path), self.stated(path)
        *parents, key = path.split(".")
        node: Any = self.config
        for parent in parents:
            if not isinstance(node.get(parent), dict | list):
                node[parent] = {}
            node = node[parent]
        node[int(key) if isinstance(node, list) else key] = value
        is_copy = key not in self.defaults or key == "vocab_size"
        if path == _TEXT + key and is_copy and self.config.get(key, ...) == old:
            self.config[key] = value


def flattened(node: Any, above: str = "") -> dict[str, Any]:
    """Each value by its path. The items of a list of numbers are there too."""
    is_numbers = isinstance(node, list) and all(type(each) is int for each in node)
    items = node.items() if isinstance(node, dict) else enumerate(node) if is_numbers else ()
    inner = {
        path: x for key, each in items for path, x in flattened(each, f"{above}{key}.").items()
    }
    return inner if isinstance(node, dict) else {above[:-1]: node} | inner
