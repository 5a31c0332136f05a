"""A CUDA C++ kernel, its source, and the shape of one launch."""

import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, get_args, get_type_hints

from trilith._errors import CompileError
from trilith._jit.arguments import Pointer, TensorMap, Values, Words, leaves, words_of

TENSOR_MAP_WORDS = 16
PORTABLE_CLUSTER = 8
"""The most thread blocks in a cluster that CUDA promises."""

_TENSOR_MAP_ALIGNMENT_WORDS = 8
_PACKAGE = Path(__file__).parents[1]
_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)
_FIELDS = re.compile(r"FIELDS_OF\((\w+), ([\w,\s]+)\);")
_CONDITIONAL = "template <class T> struct Conditional { T argument; const int* condition; };\n"


class Kernel(NamedTuple):
    """One compilation of a source file. Its entry takes a single struct of 64-bit fields."""

    path: str
    """From the package's root, as are the paths that sources include."""
    entry: str
    defines: tuple[tuple[str, int | str], ...]
    uses_pdl: bool = False
    records: tuple[type, ...] = ()
    """That struct as a NamedTuple, and any that its headers need. `FIELDS_OF(Record, names);` declares the fields."""
    is_conditional: bool = False
    """The address of an int follows that struct. If the int is zero, the kernel ends at once."""

    def source(self) -> str:
        """The whole translation unit, so that the compiler reads no file and the cache's key misses nothing."""
        defines = "".join(f"#define {name} {value}\n" for name, value in self.defines)
        records = {record.__name__: record for record in _with_inner_ones(self.records)}
        text = _FIELDS.sub(lambda use: _declarations(use, records), _with_includes(self.path, set()))
        return defines + (_behind_a_condition(text, self.entry) if self.is_conditional else text)


class Launch(NamedTuple):
    """A kernel on a one-dimensional grid."""

    kernel: Kernel
    blocks: int
    threads: int
    shared_bytes: int
    words: Words = words_of([])
    """A plan leaves them to whoever knows the operands."""
    cluster: int = 1
    """The thread blocks in each."""
    is_cooperative: bool = False
    """All thread blocks run at the same time."""

    def given(self, argument: tuple[Any, ...]) -> "Launch":
        """The same, with its kernel's record. Tensor maps come first in that, and it is padded to their alignment."""
        flat: list[Any] = []
        for _, leaf in leaves(argument):
            flat += [leaf, *[0] * (TENSOR_MAP_WORDS - 1)] if isinstance(leaf, TensorMap) else [leaf]
        padding = -len(flat) % _TENSOR_MAP_ALIGNMENT_WORDS if isinstance(flat[0], TensorMap) else 0
        return self._replace(words=words_of([*flat, *[0] * padding]))

    def only_if(self, condition: Pointer) -> "Launch":
        """The same, with a kernel that does nothing if this int is zero."""
        known, named, tensor_maps = self.words
        words = array("q", [0] * (_TENSOR_MAP_ALIGNMENT_WORDS if tensor_maps else 1))
        extended = Words(known + words, (*named, (len(known), condition.name, condition.offset)), tensor_maps)
        return self._replace(kernel=self.kernel._replace(is_conditional=True), words=extended)

    def fields(self, values: Values, encode: Callable[[TensorMap, int], bytes]) -> Sequence[int]:
        """The kernel's struct for one call."""
        fields = self.words.filled(values)
        for place, tiles in self.words.tensor_maps:
            fields[place : place + TENSOR_MAP_WORDS] = array("q", encode(tiles, values[tiles.data.name]))
        return fields


def _with_inner_ones(records: Iterable[type]) -> Iterator[type]:
    for record in records:
        yield record
        yield from _with_inner_ones(hint for hint in get_type_hints(record).values() if hasattr(hint, "_fields"))


def _declarations(use: re.Match[str], records: dict[str, type]) -> str:
    """An int is an `Index`, and `Annotated[Pointer, "Real*"]` gives its C type. Other types keep their names."""
    if use[1] not in records:  # another kernel's
        return use[0]
    hints = get_type_hints(records[use[1]], include_extras=True)
    if " ".join(use[2].split()) != ", ".join(hints):
        raise CompileError(f"{use[0]} should list {', '.join(hints)}")
    if {float, bool} & {*hints.values()}:
        raise CompileError(
            f"{use[1]}'s fields are 64-bit words, so it needs a Number for a float, and an int for a bool"
        )
    types = ("Index" if hint is int else (get_args(hint) or [hint.__name__])[-1] for hint in hints.values())
    return " ".join(f"{kind} {name};" for kind, name in zip(types, hints, strict=True)) + "\n" * use[2].count("\n")


def _behind_a_condition(source: str, entry: str) -> str:
    """An earlier kernel sets the condition, so it is read only after the wait."""
    start = r"(const __grid_constant__ Conditional<\1> conditional) { pdl_wait(); if (!*conditional.condition) return;"
    usual = rf"\b{entry}\(const (?:__grid_constant__ )?(\w+) (\w+)\) {{"
    changed, count = re.subn(usual, rf"{entry}{start} const \1& \2 = conditional.argument;", source)
    assert count == 1, f"{entry} should take one const struct"
    return _CONDITIONAL + changed


def _with_includes(path: str, included: set[str]) -> str:
    if path in included:
        return ""
    included.add(path)
    text = (_PACKAGE / path).read_text(encoding="utf-8")

    def expand(include: re.Match[str]) -> str:
        next_line = text.count("\n", 0, include.end()) + 2
        return f'{_with_includes(include[1], included)}#line {next_line} "{path}"'

    return f'#line 1 "{path}"\n{_INCLUDE.sub(expand, text)}'
