"""Fresh interpreters, for what depends on a process's start."""

import subprocess
import sys


def start_python(*arguments):
    return subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def output_of(process):
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    return output
