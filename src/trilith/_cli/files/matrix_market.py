"""Matrix Market files, dense or coordinate, plain or compressed.

SciPy would not do. It takes "1,5" for 1 and "1.5D+02" for 1.5, and a symmetric file that is cut short for one
that ends in zeros. Under a memory cap its writer's threads fail to start.
"""

import importlib
import re
import reprlib
import warnings
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trilith._cli.files.format import Admit, Format, Key

_Matrix = NDArray[np.float64]
_PACKERS = {"": "io", ".gz": "gzip", ".bz2": "bz2"}  # by name, since Python can be built without bz2
_BANNER = {
    "object": ("matrix",),
    "format": ("array", "coordinate"),
    "field": ("real", "double", "integer", "unsigned-integer", "complex", "pattern"),
    "symmetry": ("general", "symmetric", "hermitian", "skew-symmetric"),
}
_BLOCK_CHARACTERS = 2**16
_EXPONENT_LETTERS = str.maketrans("DdQq", "eeee")
_BARE_EXPONENT = re.compile(r"(\.[0-9]+)([+-][0-9]{3})\b")


def _read(path: Path, _key: Key, admit: Admit) -> Tensor:
    with _open(path, "rt", encoding="utf-8-sig", errors="replace") as file:
        is_array, mirror = _banner_of(file)
        rows, columns, *count = _sizes_of(file, ("rows", "columns") if is_array else ("rows", "columns", "entries"))
        admit((rows, columns), torch.float64)
        if mirror and rows != columns:
            raise ValueError(f"it is marked as one triangle of a square matrix, but has {rows} x {columns} entries")
        if is_array:
            matrix = _from_array(file, rows, columns, mirror)
        else:
            matrix = _from_coordinates(file, (rows, columns), count[0], mirror)
    if mirror:
        (np.add if mirror > 0 else np.subtract)(matrix, np.tril(matrix, -1).T, out=matrix)
    return torch.from_numpy(matrix)


def _banner_of(file: IO[str]) -> tuple[bool, int]:
    """Whether the file is an array; and if it holds only one triangle, the sign of the mirror image, or else 0."""
    words = file.readline(1024).lower().split()
    if len(words) < 5 or words[0] not in ("%%matrixmarket", "%matrixmarket"):
        raise ValueError(f"line 1: it must start with %%MatrixMarket and four words: {', '.join(_BANNER)}")
    for (name, known), word in zip(_BANNER.items(), words[1:], strict=False):
        if word not in known:
            raise ValueError(f"line 1: its {name} is {reprlib.repr(word)}, but {' or '.join(known[:2])} is needed")
    layout, field, symmetry = words[2:5]
    if field in ("complex", "pattern"):
        raise ValueError(f"line 1: it is a {field} matrix, but real numbers are needed")
    return layout == "array", {"general": 0, "skew-symmetric": -1}.get(symmetry, 1)


def _sizes_of(file: IO[str], names: tuple[str, ...]) -> list[int]:
    number, fields = next(_lines_of(file), (0, []))
    if not fields:
        raise ValueError("it ends before its line of sizes")
    if len(fields) != len(names) or not all(re.fullmatch(r"\+?[0-9]{1,18}", field) for field in fields):
        given = reprlib.repr(" ".join(fields))
        raise ValueError(f"line {number}: the sizes are {given}, but whole numbers are needed: {', '.join(names)}")
    return list(map(int, fields))


def _from_array(file: IO[str], rows: int, columns: int, mirror: int) -> _Matrix:
    """The file goes column by column. Its lines may hold several values, if all hold as many."""
    _, first = next(_entry_lines(file, 0), (0, [""]))
    values = _entries_of(file, (), len(first), rows * (rows + mirror) // 2 if mirror else rows * columns)["values"]
    if not mirror:
        return np.ascontiguousarray(values.reshape(columns, rows).T)
    matrix = np.zeros((rows, rows))
    matrix.T[np.tri(rows, k=min(mirror, 0), dtype=bool).T] = values.ravel()
    return matrix


def _from_coordinates(file: IO[str], shape: tuple[int, int], count: int, mirror: int) -> _Matrix:
    """Repeated entries add up, as in an assembled stiffness matrix."""
    entries, (height, width) = _entries_of(file, ("row", "column"), 1, count), shape
    rows, columns, values = entries["row"], entries["column"], entries["values"].ravel()
    if (outside := (np.minimum(rows, columns) < 1) | (rows > height) | (columns > width)).any():
        at, last = outside.argmax(), height if height == width else shape
        raise _error_at(
            file, at, f"it has an entry at ({rows[at]}, {columns[at]}), but indices must be from 1 to {last}"
        )
    if mirror < 0 and (on_diagonal := (rows == columns) & (values != 0)).any():
        raise _error_at(file, on_diagonal.argmax(), "it is marked skew-symmetric, but has an entry on the diagonal")
    if mirror:
        _refuse_twins(file, height, rows, columns)
        values = np.where(rows < columns, mirror * values, values)
        rows, columns = np.maximum(rows, columns), np.minimum(rows, columns)
    matrix = np.zeros(shape)
    with np.errstate(all="ignore"):  # a sum that is not finite is reported later
        np.add.at(matrix, (rows - 1, columns - 1), values)
    return matrix


def _refuse_twins(file: IO[str], n: int, rows: NDArray[np.int64], columns: NDArray[np.int64]) -> None:
    """To add up an entry and its mirror image would double them."""
    places, mirrors = (rows - 1) * n + columns - 1, (columns - 1) * n + rows - 1
    if (twins := np.intersect1d(places[rows > columns], mirrors[rows < columns])).size:
        first, second = sorted((int((places == twins[0]).argmax()), int((mirrors == twins[0]).argmax())))
        row, column, (earlier, _) = rows[first], columns[first], next(_entry_lines(file, first))
        both = f"({row}, {column}) and ({column}, {row})"
        raise _error_at(file, second, f"it is marked symmetric but lists both {both}, the first on line {earlier}")


def _entries_of(file: IO[str], indices: tuple[str, ...], width: int, count: int) -> NDArray[Any]:
    """A record for each line after the sizes: its indices, and `width` finite values. `count` is of all values."""
    dtype = np.dtype([*((name, np.int64) for name in indices), ("values", np.float64, (width,))])
    blocks = [np.empty(0, dtype)]
    next(_lines_of(file))
    while text := file.read(_BLOCK_CHARACTERS) + file.readline():
        try:
            blocks.append(_parsed(text, dtype))
        except ValueError:
            _refuse_bad_line(file, sum(map(len, blocks)), indices, width)
            raise
    entries = np.concatenate(blocks)
    values = entries["values"]
    if values.size != count:
        problem = f"its header calls for {count} entries, but it has {values.size}"
        raise _error_at(file, count // width, problem) if values.size > count else ValueError(problem)
    if not (is_finite := np.isfinite(values)).all():
        at = is_finite.argmin()
        raise _error_at(file, at // width, f"the value is {values.flat[at]} in float64, but a finite one is needed")
    return entries


def _parsed(text: str, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Fortran writes 1.0D+02 for 1.0e+02, and 1.0-100 for 1.0e-100."""
    text = text.translate(_EXPONENT_LETTERS)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # a block may be all comments
        try:
            return np.loadtxt(text.split("\n"), dtype, comments="%", ndmin=1)
        except ValueError:  # only now, since the search is slow
            return np.loadtxt(_BARE_EXPONENT.sub(r"\1e\2", text).split("\n"), dtype, comments="%", ndmin=1)


def _refuse_bad_line(file: IO[str], start: int, indices: tuple[str, ...], width: int) -> None:
    """NumPy's own message counts neither comments nor blank lines."""
    kinds = [(np.int64, f"a {name}'s index") for name in indices] + [(np.float64, "a number")] * width
    needed = f"{', '.join(indices)} and value are needed" if indices else f"the first line of entries has {width}"
    for number, fields in _entry_lines(file, start):
        if len(fields) != len(kinds):
            found = f"{len(fields)} {'field' if len(fields) == 1 else 'fields'}"
            raise ValueError(f"line {number}: {reprlib.repr(' '.join(fields))} has {found}, but {needed}")
        for field, (dtype, kind) in zip(fields, kinds, strict=True):
            try:
                _parsed(field, np.dtype(dtype))
            except ValueError as error:
                raise ValueError(f"line {number}: {reprlib.repr(field)} is not {kind}") from error


def _error_at(file: IO[str], entry: int | np.intp, problem: str) -> ValueError:
    number, _ = next(_entry_lines(file, int(entry)))
    return ValueError(f"line {number}: {problem}")


def _entry_lines(file: IO[str], start: int) -> Iterator[tuple[int, list[str]]]:
    return islice(_lines_of(file), 1 + start, None)


def _lines_of(file: IO[str]) -> Iterator[tuple[int, list[str]]]:
    """From the file's start, the number and fields of each line that has any. Too slow for a sound file's entries."""
    file.seek(0)
    for number, line in enumerate(iter(file.readline, ""), 1):
        if fields := line.partition("%")[0].split():
            yield number, fields


def _write(path: Path, _key: str, tensor: Tensor) -> None:
    """In float64, so that a reader gets a float32 result's exact values. A vector is one column."""
    tensor = tensor[:, None] if tensor.ndim == 1 else tensor
    with _open(path, "wt", encoding="ascii") as file:
        file.write("%%MatrixMarket matrix array real general\n{} {}\n".format(*tensor.shape))
        for column in tensor.mT:
            file.write("\n".join(map(repr, column.tolist())) + "\n")


def _open(path: Path, mode: str, **options: str) -> IO[str]:
    file: IO[str] = importlib.import_module(_PACKERS.get(path.suffix.lower(), "io")).open(path, mode, **options)
    return file


MATRIX_MARKET = Format(
    name="Matrix Market",
    suffixes=tuple(name + packing for name in (".mtx", ".mm") for packing in _PACKERS),
    library="numpy",
    has_keys=False,
    has_batches=False,
    read=_read,
    write=_write,
)
