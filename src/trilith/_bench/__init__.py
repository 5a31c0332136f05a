"""Trilith beside its rivals, in speed and accuracy."""

from trilith._bench.cholesky import CHOLESKY

SUITES = {suite.name: suite for suite in (CHOLESKY,)}
