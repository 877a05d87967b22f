"""Loads a recipe's YAML with PyYAML, with limits on its size and fewer surprising types.

ruamel.yaml would change what recipes mean: it reads `08` as a number, `010` as ten and dates as
dates. It also lets a key repeat beside a `<<` merge, and does not limit anchors.
"""

import re
from itertools import islice
from typing import Any

import yaml

from driftline.sources.rows import MAX_NESTING

_MAX_CHARACTERS = 500_000
_MAX_EXPANDED = 10 * _MAX_CHARACTERS
_TOO_DEEP = f"it is nested over {MAX_NESTING} levels deep"


class Loader(yaml.SafeLoader):
    """Refuses repeated keys, of which PyYAML silently keeps the last, and oversized documents."""

    def __init__(self, text: str) -> None:
        if len(text) > _MAX_CHARACTERS:
            raise yaml.YAMLError(f"it has over {_MAX_CHARACTERS:,} characters")
        super().__init__(text)
        self._depth = 0

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        self._depth += 1
        if self._depth > MAX_NESTING:
            raise yaml.MarkedYAMLError(None, None, _TOO_DEEP, self.get_mark())
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def construct_document(self, node: yaml.Node) -> Any:
        """Anchors can refer to themselves, or multiply a few lines into billions of values."""
        level, size, characters = [node], 0, 0
        for _ in range(MAX_NESTING + 1):
            inner = (part for one in level if isinstance(one.value, list) for part in one.value)
            nodes = (one for part in inner for one in (part if isinstance(part, tuple) else [part]))
            level = list(islice(nodes, _MAX_CHARACTERS))
            characters += sum(len(one.value) for one in level if isinstance(one.value, str))
            if characters > _MAX_EXPANDED:
                raise yaml.YAMLError(f"its anchors expand to over {_MAX_EXPANDED:,} characters")
            if (size := size + len(level)) >= _MAX_CHARACTERS:
                break
        if level:
            raise yaml.YAMLError("its anchors expand without end")
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        None, None, f"'{key.value}' is set twice", key.start_mark
                    )
                seen.add(key.value)
            elif isinstance(key, yaml.MappingNode):
                raise yaml.MarkedYAMLError(None, None, "braces inside braces", key.start_mark)
        return super().construct_mapping(node, deep)


# As in YAML 1.2: `5e-5` is a number, and `no`, `off` and dates are text.
Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if not tag.endswith(("bool", "timestamp"))]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
Loader.add_implicit_resolver(
    "tag:yaml.org,2002:bool", re.compile(r"(?i)(true|false)$"), list("tTfF")
)
Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)
