"""Netlib's own test programs for level 3, from Debian's libblas-test, drive the kernels through netlib_shim.c."""

import os
import socket
import struct
import subprocess
from pathlib import Path

import pytest
import torch

from trilith import blas

PROGRAMS = next(Path(os.environ.get("NETLIB_ROOT", "/")).glob("usr/lib/*/blas/xblat3s"), None)
pytestmark = pytest.mark.skipif(PROGRAMS is None, reason="needs Debian's libblas-test")

RETURN, READ, WRITE = range(3)
SIGNATURES = {
    "gemm": "transa transb m n k alpha a lda b ldb beta c ldc",
    "symm": "side uplo m n alpha a lda b ldb beta c ldc",
    "trmm": "side uplo transa diag m n alpha a lda b ldb",
    "trsm": "side uplo transa diag m n alpha a lda b ldb",
    "syrk": "uplo transa n k alpha a lda beta c ldc",
    "syr2k": "uplo transa n k alpha a lda b ldb beta c ldc",
}
REDUCED = {"sizes": [0, 3], "alphas": [0.0, 0.7], "betas": [0.0, 1.3]}
STOCK = {"sizes": [0, 1, 2, 3, 5, 9], "alphas": [0.0, 1.0, 0.7], "betas": [0.0, 1.0, 1.3]}
LARGE = {"sizes": [7, 16, 33, 64, 65], "alphas": [0.7], "betas": [0.0, 1.3]}


class Call:
    """A Fortran call's arguments, by name. Matrices come whole, padding included, and so go back."""

    def __init__(self, channel, addresses, dtype, device):
        self.channel, self.addresses, self.dtype, self.device, self.storages = channel, addresses, dtype, device, {}

    def read(self, name, size):
        self.channel.sendall(struct.pack("3Q", READ, self.addresses[name], size))
        return bytearray(self.channel.recv(size, socket.MSG_WAITALL))

    def __getattr__(self, name):
        if name in ("alpha", "beta"):
            return torch.frombuffer(self.read(name, self.dtype.itemsize), dtype=self.dtype).item()
        if name in ("side", "uplo", "transa", "transb", "diag"):
            return self.read(name, 1).decode()
        return int.from_bytes(self.read(name, 4), "little")

    def matrix(self, name, rows, columns, transpose="N"):
        if transpose != "N":
            return self.matrix(name, columns, rows).mT
        leading = getattr(self, f"ld{name}")
        stored = self.read(name, leading * max(1, columns) * self.dtype.itemsize)
        self.storages[name] = torch.frombuffer(stored, dtype=self.dtype).to(self.device)
        return self.storages[name].as_strided((rows, columns), (1, leading))

    def finish(self):
        for name, storage in self.storages.items():
            self.channel.sendall(
                struct.pack("3Q", WRITE, self.addresses[name], storage.nbytes) + storage.cpu().numpy().tobytes()
            )
        self.channel.sendall(struct.pack("3Q", RETURN, 0, 0))


def answer(routine, call):
    n = call.n
    if routine == "gemm":
        m, k = call.m, call.k
        a, b = call.matrix("a", m, k, call.transa), call.matrix("b", k, n, call.transb)
        return blas.gemm(a, b, call.matrix("c", m, n), alpha=call.alpha, beta=call.beta)
    options = {"upper": call.uplo == "U", "alpha": call.alpha}
    if routine in ("syrk", "syr2k"):
        operands = [call.matrix(name, n, call.k, call.transa) for name in "ab" if name in call.addresses]
        return getattr(blas, routine)(*operands, call.matrix("c", n, n), beta=call.beta, **options)
    m, left = call.m, call.side == "L"
    order, b = m if left else n, call.matrix("b", m, n)
    if routine == "symm":
        return blas.symm(
            call.matrix("a", order, order), b, call.matrix("c", m, n), left=left, beta=call.beta, **options
        )
    options["upper"] ^= call.transa != "N"
    a = call.matrix("a", order, order, call.transa)
    return getattr(blas, routine)(a, b, left=left, unitriangular=call.diag == "U", out=b, **options)


def report_of(folder, routine, dtype, device, values):
    prefix = "s" if dtype == torch.float32 else "d"
    shim = Path(__file__).with_name("netlib_shim.c")
    subprocess.run(["gcc", "-shared", "-fPIC", shim, "-o", folder / "libblas.so.3"], check=True)
    # No snapshot, and no test of error exits: those are about Fortran's argument positions. Netlib's threshold is 16.
    lines = ["'report'", "6", "'unused'", "-1", "F", "F", "F", "16.0"]
    lines += [line for each in values.values() for line in (str(len(each)), " ".join(map(str, each)))]
    (folder / "input").write_text("\n".join([*lines, f"{(prefix + routine).upper():6} T\n"]))

    ours, theirs = socket.socketpair()
    libraries = f"{folder}:{PROGRAMS.parents[1]}"
    with ours, (folder / "input").open() as given:
        environment = {"LD_LIBRARY_PATH": libraries, "SHIM_SOCKET": str(theirs.fileno())}
        program = PROGRAMS.with_name(f"xblat3{prefix}")
        process = subprocess.Popen(program, cwd=folder, stdin=given, env=environment, pass_fds=[theirs.fileno()])
        theirs.close()
        while header := ours.recv(8 * 14, socket.MSG_WAITALL):
            addresses = dict(zip(SIGNATURES[routine].split(), struct.unpack("8x13Q", header), strict=False))
            answer(routine, call := Call(ours, addresses, dtype, device))
            call.finish()
    assert process.wait() == 0
    return (folder / "report").read_text()


def assert_passes(report):
    """The programs exit with 0 whatever they find."""
    assert report.count("PASSED THE COMPUTATIONAL TESTS") == 1, report
    assert "*****" not in report, report


@pytest.mark.parametrize("routine", SIGNATURES)
def test_reduced_input_in_the_emulator(emulator, tmp_path, routine, dtype):
    assert_passes(report_of(tmp_path, routine, dtype, "cpu", REDUCED))
    assert emulator.launches


@pytest.mark.gpu
@pytest.mark.parametrize("routine", SIGNATURES)
def test_stock_input_and_sizes_up_to_65(tmp_path, routine, dtype):
    for values in (STOCK, LARGE):
        assert_passes(report_of(tmp_path, routine, dtype, "cuda", values))


@pytest.mark.gpu
@pytest.mark.usefixtures("always_packs")
def test_fp16_planes_meet_netlib_s_threshold(tmp_path):
    assert_passes(report_of(tmp_path, "gemm", torch.float32, "cuda", LARGE | {"betas": [1.3]}))


def test_a_wrong_routine_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(blas, "syrk", lambda a, c, upper, **scalars: blas.gemm(a, a.mT, c, **scalars))
    assert "PASSED" not in report_of(tmp_path, "syrk", torch.float32, "cpu", REDUCED)
