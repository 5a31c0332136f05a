import sys
from xml.etree import ElementTree

import pytest

from trilith import Graph


def drawn(graph, tag):
    pytest.importorskip("pygraphviz")
    return list(ElementTree.fromstring(graph._repr_svg_()).iter(f"{{http://www.w3.org/2000/svg}}{tag}"))


def test_dot():
    inner, graph = Graph(), Graph()
    inner.task(abs, inner.task(int))
    graph.task(print, graph.task(inner).named("box").succeed(graph.task(dict)))
    assert graph.to_dot().splitlines()[3:-1] == [
        "  subgraph cluster_task_0 {",
        '    label="box"',
        '    task_0_0 [label="int#0"]',
        '    task_0_1 [label="abs#1"]',
        "    task_0_0 -> task_0_1",
        "  }",
        '  task_1 [label="dict#1"]',
        '  task_2 [label="print#2"]',
        "  task_1 -> task_0_0 [lhead=cluster_task_0]",
        "  task_0_1 -> task_2 [ltail=cluster_task_0]",
    ]
    assert sum(group.get("class") == "edge" for group in drawn(graph, "g")) == 3


@pytest.mark.parametrize("name", ['"]; a -> b [x="', "<b>bold</b> &amp; &#65;", "back\\N\\", "Lᵀ {a|b}", "two\nlines"])
def test_a_name_stays_text(name):
    inner, graph = Graph(), Graph()
    inner.task(Graph()).named(name)
    graph.task(inner).named(name)
    assert [text.text for text in drawn(graph, "text")] == name.splitlines() * 2


@pytest.mark.parametrize("character", ["\0", "\x1b", "\udcff", "\uffff"], ids=ascii)
def test_a_character_that_a_picture_cannot_hold_is_left_blank(character):
    graph = Graph()
    graph.task(print).named(f"a{character}b")
    assert [text.text for text in drawn(graph, "text")] == ["a b"]


def test_without_graphviz_a_notebook_is_told_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    with pytest.warns(UserWarning, match="needs pygraphviz"):
        assert Graph()._repr_svg_() is None
