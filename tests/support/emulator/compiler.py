"""Compiles a kernel's CUDA C++ for the CPU with g++, against the headers here."""

import ctypes
import functools
import hashlib
import subprocess
from pathlib import Path

from filelock import FileLock

from trilith._files import replacing

HERE = Path(__file__).parent
COMMAND = [
    *("g++", "-std=c++20", "-O2", "-march=native", "-ffp-contract=off", "-fno-strict-aliasing", "-fno-gnu-unique"),
    *("-U_FORTIFY_SOURCE", "-fcf-protection=none"),  # both forbid a jump to another stack
    *("-fvisibility=hidden", "-fPIC"),
]
EXPORT = """
extern "C" [[gnu::visibility("default")]] const char* launch(
    const host::Shape& shape, unsigned seed, const int64_t* fields, int field_count) {{
  return launch_on_host({entry}, shape, seed, fields, field_count);
}}
"""
SOURCES = [path.read_text() for path in sorted([*HERE.glob("*.h"), *HERE.glob("*.cpp")])]


def digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()


# Apart from Trilith's own cache, which some tests empty.
CACHE = HERE.parents[2] / ".pytest_cache" / "emulator" / digest(COMMAND, EXPORT, SOURCES)


@functools.cache
def load(source, entry):
    # The headers and the scheduler take longer to compile than most kernels do.
    compiled("hopper.h.gch", "-xc++-header", HERE / "hopper.h")
    headers = "-include", CACHE / "hopper.h"
    scheduler = compiled("scheduler.o", *headers, "-c", HERE / "scheduler.cpp")
    source += EXPORT.format(entry=entry)
    library = compiled(f"{digest(source)}.so", *headers, "-shared", scheduler, "-xc++", "-", source=source)
    run = ctypes.PyDLL(library).launch  # it keeps the interpreter's lock: the scheduler's state is global
    run.restype = ctypes.c_char_p
    return run


def compiled(name, *options, source=""):
    """Once for all processes."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / f"{name}.lock"):
        if not (CACHE / name).exists():
            with replacing(CACHE / name) as staged:
                subprocess.run([*COMMAND, "-o", staged, *options], input=source, text=True, check=True)
    return CACHE / name
