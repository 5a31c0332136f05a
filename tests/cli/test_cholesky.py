import bz2
import gzip
import io
import re
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import safetensors.torch
import scipy.io
import torch
from support.processes import output_of, start_python

L = np.array([[2.0, 0, 0], [1, 3, 0], [-1, 2, 4]])
A = L @ L.T
SYMMETRIC_ENTRIES = "3 3 6\n1 1 4\n2 1 2\n3 1 -2\n2 2 10\n3 2 5\n3 3 21\n"


def npy(array):
    np.save(file := io.BytesIO(), array)
    return "A.npy", file.getvalue()


def tensors(**named):
    return "A.safetensors", safetensors.torch.save(named)


def mtx(kind, body):
    return "A.mtx", f"%%MatrixMarket matrix {kind}\n{body}".encode()


def edited(file, edit, name=None):
    return name or file[0], edit(file[1])


def changed(array, index, value):
    array = array.copy()
    array[index] = value
    return array


def saved(file):
    Path(file[0]).write_bytes(file[1])
    return file[0]


COORDINATES = mtx("coordinate real symmetric", SYMMETRIC_ENTRIES)

READABLE = {
    "float64": (npy(A), "f8"),
    "float32": (npy(A.astype("f4")), "f4"),
    "float16": (npy(A.astype("f2")), "f4"),
    "long double": (npy(A.astype(np.longdouble)), "f8"),
    "integer": (npy(A.astype("i2")), "f8"),
    "big-endian": (npy(A.astype(">f4")), "f4"),
    "Fortran order, lower triangle": (npy(np.asfortranarray(np.tril(A))), "f8"),
    "upper triangle": (npy(np.triu(A)), "f8"),
    "capitals": (edited(npy(A), bytes, "A.NPY"), "f8"),
    "bfloat16": (tensors(a=torch.tensor(A).bfloat16()), "f4"),
    "integer tensor": (tensors(a=torch.tensor(A).long()), "f8"),
    "dense": (mtx("array real general", "3 3\n" + "\n".join(map(str, A.ravel()))), "f8"),
    "dense symmetric": (mtx("array integer symmetric", "% note\n\n3 3\n4\n2\n-2\n+10\n5\n21 "), "f8"),
    "coordinates": (COORDINATES, "f8"),
    "general, one triangle": (mtx("coordinate real general", SYMMETRIC_ENTRIES), "f8"),
    "symmetric, either triangle": (edited(COORDINATES, lambda text: text.replace(b"3 1 -2", b"1 3 -2")), "f8"),
    "repeats": (mtx("coordinate real symmetric", "3 3 7\n2 1 1" + SYMMETRIC_ENTRIES[5:].replace("1 2", "1 1")), "f8"),
    "gzipped": (edited(COORDINATES, gzip.compress, "A.mtx.gz"), "f8"),
    "bzip2": (edited(COORDINATES, bz2.compress, "A.mtx.bz2"), "f8"),
    "Fortran's exponents": (mtx("array real symmetric", "3 3\n4.0D+00\n2.0d0\n-20D-1\n.1Q2\n0.5+001\n2.1E1\n"), "f8"),
    "several values a line": (mtx("array real symmetric", "3 3\n4 2 -2\n10 5 21\n"), "f8"),
    "other words": (edited(mtx("COORDINATE Double Hermitian", SYMMETRIC_ENTRIES), lambda text: text[1:]), "f8"),
    "saved on Windows": (edited(COORDINATES, lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n")), "f8"),
    "Latin-1 comment": (edited(COORDINATES, lambda text: text.replace(b"\n", b"\n% M\xfcller\n", 1)), "f8"),
}

REFUSED = [
    (npy(np.ones((2, 3))), r"shape is \(2, 3\), but a square"),
    (npy(np.ones(3)), r"shape is \(3,\)"),
    (
        npy(np.stack([A, changed(A, (0, 2), 7)])),
        r"matrix \[1\] is not symmetric: entry \[0, 2\] is 7.0, but \[2, 0\] is -2.0",
    ),
    (npy(np.stack([A, np.tril(A)])), r"matrix \[1\] is not symmetric"),
    (npy(np.array([[1e12, 0, 0], [0, 1, 0.5], [0, 0.4, 1]])), r"not symmetric: entry \[1, 2\]"),
    (npy(changed(A, (0, 1), np.nan)), r"the matrix is not finite: entry \[0, 1\] is nan"),
    (npy(np.stack([A, A, changed(A, (1, 1), 1)])), r"matrix \[2\] is not positive definite: .* minor of order 2 "),
    (npy(np.zeros((2, 2), "f4")), "order 1 .* try --dtype float64"),
    (npy(np.tril(-A)), "not positive definite"),
    (npy(A.astype(complex)), "holds complex128"),
    (npy(A.astype(object)), "pickled Python objects"),
    (edited(npy(A), lambda data: data[:-1]), "cut short"),
    (edited(npy(A), lambda data: data.replace(b"}", b"(")), "header"),
    (("A.npy", b""), "cannot be read as NumPy"),
    (("A.csv", b"4,2\n2,10\n"), "must end in one of .npy"),
    (tensors(a=torch.eye(2), b=torch.eye(2)), "2 tensors; choose with --key among 'a', 'b'"),
    (tensors(), "no tensor"),
    (tensors(a=torch.eye(2).to(torch.float8_e4m3fn)), "'a' is F8_E4M3"),
    (edited(tensors(a=torch.eye(2)), lambda data: data[:-1]), "cannot be read as safetensors"),
    (mtx("coordinate real symmetric", "10000000 10000000 1\n1 1 1\n"), "does not fit in the memory"),
    (mtx("coordinate pattern symmetric", "1 1 1\n1 1\n"), "pattern matrix"),
    (mtx("array real skew-symmetric", "2 2\n1\n"), "is not symmetric"),
    (mtx("array real general", "1 1\n1,5\n"), "'1,5'"),
    (mtx("array real general", "1 1\n1.5D\n"), "line 3: '1.5D' is not a number"),
    (mtx("array real general", "1 1\n1-100\n"), "line 3: '1-100' is not a number"),
    (mtx("array real general", "% only a note\n"), "ends before its line of sizes"),
    (mtx("array real general", "% note\n\n1 1 1\n1\n"), "line 4: the sizes are '1 1 1', .*: rows, columns$"),
    (mtx("coordinate real general", "\n-1 -1 0\n"), "line 3: the sizes are '-1 -1 0'"),
    (mtx("array real", "1 1\n1\n"), "line 1: it must start with %%MatrixMarket and four words"),
    (mtx("array real symetric", "1 1\n1\n"), "line 1: its symmetry is 'symetric', but general or symmetric"),
    (mtx("array real symmetric", "2 2\n1\n\n0 1\n"), "line 5: '0 1' has 2 fields, but the first line of entries has 1"),
    (mtx("array real general", "2 2\n1 0\n0 1\n\n0 0\n"), "line 6: its header calls for 4 entries, but it has 6"),
    (mtx("array real general", "2 2\n1 0\n\n0 inf\n"), "line 5: the value is inf"),
    (mtx("array real symmetric", "2 2\n1\n0\n"), "calls for 3 entries, but it has 2"),
    (mtx("coordinate real general", "2 2 1000000000000\n1 1 1\n"), "but it has 1"),
    (mtx("coordinate real general", "2 2 2\n0 0 1\n1 1 1\n"), r"\(0, 0\), but indices must be from 1 to 2"),
    (mtx("coordinate real symmetric", "2 2 4\n1 1 9\n2 1 1\n1 2 1\n2 2 9\n"), r"lists both \(2, 1\) and \(1, 2\)"),
    (("A.mtx", b"1 1\n1\n"), "must start with %%MatrixMarket"),
    (edited(COORDINATES, lambda text: gzip.compress(text)[:-9], "A.mtx.gz"), "ended before"),
    (edited(COORDINATES, lambda text: bz2.compress(text)[:-9], "A.mtx.bz2"), "ended before"),
    (edited(COORDINATES, bytes, "A.mm.bz2"), "cannot be read as Matrix Market: Invalid data"),
    (("A\n\x1b.npy", b"?"), r"A\\n\\x1b.npy"),
]


def assert_refused(run, cause):
    assert run.status == 1
    assert len(run.remarks) == 1
    assert re.search(cause, run.remarks[0])


@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize("name", READABLE)
def test_every_way_to_store_a_matrix_gives_its_factor(command, name, upper):
    file, dtype = READABLE[name]
    assert command(f"cholesky {saved(file)} -o L.npy" + " --upper" * upper).status == 0
    factor = np.load("L.npy")
    assert factor.dtype == dtype
    np.testing.assert_allclose(factor, L.T if upper else L, rtol=1e-6)


@pytest.mark.parametrize(("file", "cause"), REFUSED, ids=[cause for _, cause in REFUSED])
def test_a_bad_file_gets_one_line_and_nothing_is_written(command, file, cause):
    Path("L.npy").write_text("earlier work")
    assert_refused(command(f"cholesky {saved(file)} -o L.npy"), cause)
    assert Path("L.npy").read_text() == "earlier work"
    assert len(list(Path().iterdir())) == 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("-o A.npy", "it is the input"),
        ("-o missing/L.npy", "^trilith: cannot write missing/L.npy: there is no folder"),
        ("-o L.txt", "must end in one of"),
        ("-o L.mtx", "the result is a batch"),
        ("-o L.npy --key a", "--key picks among several"),
        ("-o L.npy --device tpu", "device is 'tpu'"),
        ("-o L.npy --dtype float32", r"matrix \[1\] is too large for float32: entry \[0, 0\] is 4e\+40"),
    ],
)
def test_options_that_cannot_be_met(command, options, cause):
    assert_refused(command(f"cholesky {saved(npy(np.stack([A, 1e40 * A])))} {options}"), cause)
    assert [path.name for path in Path().iterdir()] == ["A.npy"]


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        ("missing/L.npy", "cannot write missing/L.npy: there is no folder"),
        ("folder.npy", "cannot write folder.npy: it is not a regular file"),
        ("L.txt", "L.txt: the name must end in"),
    ],
)
@pytest.mark.parametrize("name", ["A.npy", "A.safetensors", "A.mtx"])
def test_the_destination_is_judged_before_the_input_is_read(command, name, output, cause):
    Path("folder.npy").mkdir()
    assert_refused(command(f"cholesky {saved((name, b'damaged'))} -o {output}"), f"^trilith: {cause}")


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("2 2 1,5", "'1,5' is not a number"),
        ("2 2.5 1", "'2.5' is not a column's index"),
        ("2 2", "'2 2' has 2 fields, but row, column and value are needed"),
        ("2 2 1 0", "'2 2 1 0' has 4 fields"),
        ("3 1 1", r"it has an entry at \(3, 1\)"),
        ("1 2 1", r"it is marked symmetric but lists both \(2, 1\) and \(1, 2\), the first on line 6"),
        ("2 2 NaN", "the value is nan"),
        ("2 2 1D999", "the value is inf"),
    ],
)
@pytest.mark.parametrize("before", [0, 8000])
def test_a_bad_entry_is_named_by_its_line_in_the_file(command, entry, cause, before):
    body = f"% note\n\n2 2 {before + 3}\n  % note\n2 1 1\n" + "1 1 1.0D0 % note\n\n" * before + f"{entry}\n2 2 1\n"
    file = mtx("coordinate real symmetric", body)
    packed = edited(file, lambda text: bz2.compress(b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n")), "A.mtx.bz2")
    for name in (saved(file), saved(packed)):
        assert_refused(command(f"cholesky {name} -o L.npy"), f": line {7 + 2 * before}: {cause}")


def test_a_long_file_from_fortran_is_read_exactly(command):
    matrix = np.exp(-(np.subtract.outer(*[np.arange(120.0)] * 2) ** 2) / 4)
    text = "\n".join(f"{value:.17E}" for value in matrix.ravel())
    text = re.sub(r"E(-\d{3})", r"\1", text).replace("E", "D")  # three digits leave no room for the letter
    for file, output in ((mtx("array real general", f"120 120\n{text}"), "L.npy"), (npy(matrix), "expected.npy")):
        assert command(f"cholesky {saved(file)} -o {output}").status == 0
    np.testing.assert_array_equal(np.load("L.npy"), np.load("expected.npy"))


def test_underflow_is_not_blamed_on_the_matrix(command):
    assert_refused(command(f"cholesky {saved(npy(A * 1e-50))} -o L.npy --dtype float32"), "too small for float32")


def test_a_file_too_large_for_memory_is_refused_unread(command):
    np.lib.format.open_memmap("A.npy", "w+", "f4", (400_000, 400_000))  # a hole on disk
    assert_refused(command("cholesky A.npy -o L.npy"), r"needs [\d,.]+ GiB, and [\d,.]+ GiB are free")


@pytest.mark.parametrize("share", [0.5, 1.5])
@pytest.mark.parametrize("name", ["A.npy", "A.safetensors", "A.mtx"])
def test_a_memory_cap_is_not_blamed_on_the_file(capped_command, name, share):
    matrix = np.eye(3000)
    sparse = mtx("coordinate real symmetric", "3000 3000 1\n1 1 1\n")
    saved((name, dict([npy(matrix), tensors(a=torch.from_numpy(matrix)), sparse])[name]))
    run = capped_command(f"cholesky {name} -o L.npy --device cpu", share * matrix.nbytes)
    assert run == (1, "", ["trilith: the work does not fit in memory"])


@pytest.mark.parametrize(
    "error",
    [MemoryError(), RuntimeError("std::bad_alloc"), ImportError("a.so: failed to map segment from shared object")],
)
def test_memory_that_runs_out_in_a_write(command, monkeypatch, error):
    monkeypatch.setattr(torch.Tensor, "tolist", Mock(side_effect=error))
    assert_refused(command(f"cholesky {saved(npy(A))} -o L.mtx"), "^trilith: the work does not fit in memory$")
    assert [path.name for path in Path().iterdir()] == ["A.npy"]


def test_a_write_that_fails_leaves_the_earlier_file(command, monkeypatch):
    def fill_the_disk(file, _array):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    name = saved(npy(A))
    Path("L.npy").write_text("earlier work")
    monkeypatch.setattr(np, "save", fill_the_disk)
    assert_refused(command(f"cholesky {name} -o L.npy"), "cannot write L.npy: No space left")
    assert Path("L.npy").read_text() == "earlier work"
    assert len(list(Path().iterdir())) == 2


def test_asymmetry_at_the_level_of_rounding_is_accepted_and_mentioned(command):
    run = command(f"cholesky {saved(npy(changed(A, (0, 1), 2 + 1e-6)))} -o L.npy")
    assert run.remarks[-1] == "trilith: A.npy is symmetric only to rounding (1.6e-07); using the lower triangle"
    np.testing.assert_allclose(np.load("L.npy"), L, rtol=1e-15)


@pytest.mark.parametrize("shape", [(0, 0), (0, 3, 3), (2, 0, 0)])
def test_empty_arrays(command, shape):
    assert command(f"cholesky {saved(npy(np.zeros(shape)))} -o L.npy").status == 0
    assert np.load("L.npy").shape == shape


@pytest.mark.parametrize(
    ("name", "load"),
    [
        ("L.safetensors", lambda name: safetensors.torch.load_file(name)["L"]),
        ("L.mtx", scipy.io.mmread),
        ("L.mtx.gz", scipy.io.mmread),
        ("L.mtx.bz2", scipy.io.mmread),
    ],
)
def test_every_output_format_holds_the_same_bits(command, name, load):
    source = saved(tensors(a=torch.tensor(A / 7), b=torch.eye(2)))
    for output in ("L.npy", name):
        assert command(f"cholesky {source} --key a --dtype float32 -o {output}").status == 0
    np.testing.assert_array_equal(load(name), np.load("L.npy"))
    assert Path(name).stat().st_mode == Path("L.npy").stat().st_mode


def test_the_report_of_a_batch_through_the_kernels(command, emulator):
    run = command(f"cholesky {saved(npy(np.stack([A / 7] * 5).astype('f4')))} -o L.npy --device cpu")
    report = re.fullmatch(r"size +5 x 3 x 3, float32\ndevice +CPU\ntime +[\d.]+ ms\nbackward error +(.+)\n", run.output)
    assert 0 < float(report[1]) < 2.5e-7
    assert emulator.launches


def test_as_a_module_without_a_gpu(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    process = start_python("-m", "trilith", "cholesky", saved(npy(A)), "-o", "L.npy")
    assert "no CUDA GPU found, so this runs on the CPU" in process.stderr.readline()
    assert "backward error" in output_of(process)
