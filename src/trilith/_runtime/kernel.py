"""A CUDA C++ kernel, its source, and the shape of one launch. Tuples, since every call hashes them."""

import re
from pathlib import Path
from typing import NamedTuple

_PACKAGE = Path(__file__).parents[1]
_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)


class Kernel(NamedTuple):
    """One compilation of a source file. Its entry takes a single struct of 64-bit fields."""

    path: str
    """From the package's root, as are the paths that sources include."""
    entry: str
    defines: tuple[tuple[str, int], ...]

    def source(self) -> str:
        """The whole translation unit, so that the compiler reads no file and the cache's key misses nothing."""
        defines = "".join(f"#define {name} {value}\n" for name, value in self.defines)
        return defines + _with_includes(self.path, set())


class Launch(NamedTuple):
    """A kernel on a one-dimensional grid."""

    kernel: Kernel
    blocks: int
    threads: int
    shared_bytes: int


def _with_includes(path: str, included: set[str]) -> str:
    if path in included:
        return ""
    included.add(path)
    text = (_PACKAGE / path).read_text(encoding="utf-8")

    def expand(include: re.Match[str]) -> str:
        next_line = text.count("\n", 0, include.end()) + 2
        return f'{_with_includes(include[1], included)}#line {next_line} "{path}"'

    return f'#line 1 "{path}"\n{_INCLUDE.sub(expand, text)}'
