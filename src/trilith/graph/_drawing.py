"""A graph in Graphviz's language, and as a picture."""

import importlib.util
import warnings
from collections.abc import Iterator

from trilith.graph._nodes import Node, Structure

_NOT_IN_XML = (*range(32), *range(0xD800, 0xE000), 0xFFFE, 0xFFFF)
# Graphviz reads escapes and HTML entities in a label.
_ESCAPES = dict.fromkeys(_NOT_IN_XML, " ") | str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;", "\n": "\\n"})


def dot_of(structure: Structure) -> str:
    """A graph inside it is drawn as a box around its tasks."""
    lines = ["compound=true", "node [shape=box, style=rounded]", *_statements(structure, "task")]
    return "digraph {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


def svg_of(dot: str) -> str | None:
    """None makes a notebook show the graph as text."""
    if importlib.util.find_spec("pygraphviz") is None:
        warnings.warn(
            "a graph's picture needs pygraphviz: in Trilith's folder, run pip install '.[plot]'", stacklevel=1
        )
        return None
    from pygraphviz import AGraph

    return str(AGraph(string=dot).draw(format="svg", prog="dot"), "utf-8")


def _statements(structure: Structure, prefix: str) -> Iterator[str]:
    ids = {node: f"{prefix}_{place}" for node, place in structure.nodes.items()}
    for node, own_id in ids.items():
        label = f'label="{node.name.translate(_ESCAPES)}"'
        if inner := _box_of(node):
            yield f"subgraph cluster_{own_id} {{"
            yield from (f"  {line}" for line in (label, *_statements(inner, own_id)))
            yield "}"
        else:
            yield f"{own_id} [{label}]"
    for node, own_id in ids.items():
        for earlier in node.predecessors:
            ends = ("ltail", earlier), ("lhead", node)
            boxes = ", ".join(f"{side}=cluster_{ids[end]}" for side, end in ends if _box_of(end))
            yield f"{_anchor(earlier, ids[earlier], -1)} -> {_anchor(node, own_id, 0)}" + (boxes and f" [{boxes}]")


def _box_of(node: Node) -> Structure | None:
    return node.work if isinstance(node.work, Structure) and node.work.nodes else None


def _anchor(node: Node, own_id: str, index: int) -> str:
    """An edge cannot end at a box. It goes to the first or last task inside, and is cut off at the border."""
    if not (inner := _box_of(node)):
        return own_id
    task, place = list(inner.nodes.items())[index]
    return _anchor(task, f"{own_id}_{place}", index)
