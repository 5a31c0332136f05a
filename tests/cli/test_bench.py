import json
import math
import os
from pathlib import Path

import pytest
import torch
from support.dropin import rerouted_calls

from trilith._bench import exact_gp, first_call, timing
from trilith._bench.catalogue import APPS_SUITES, NN_SUITES, SPECTRA_SUITES, SUITES, SWEEP_SUITES
from trilith._dropin.switch import OVERRIDES
from trilith._jit import disk_cache


def test_the_table_the_json_and_the_plot_agree(command):
    run = command("bench cholesky --shape 3x20 --shape 1x40 --json out.json --plot out.svg")
    assert run.status == 0
    report = json.loads(Path("out.json").read_text())
    assert report["version"] == 1
    assert [series["dtype"] for series in report["series"]] == ["float32", "float64"]
    for series, bound in zip(report["series"], (2.5e-7, 5e-16), strict=True):
        batched, single = series["cases"]
        assert batched["shape"] == {"batch": 3, "n": 20}
        assert [*batched["microseconds"]] == [*single["microseconds"], "torch loop"] == [*batched["errors"]]
        assert all(0 < error < bound for error in batched["errors"].values())

        ours, *baselines = batched["microseconds"].values()
        assert (batched["speedup"], batched["speedup_over_fastest"]) == (baselines[0] / ours, min(baselines) / ours)
        assert series["mean_speedup"] == pytest.approx(math.sqrt(batched["speedup"] * single["speedup"]))
        assert f"{series['mean_speedup']:.2f}x" in run.output
        assert f"geometric mean {series['mean_speedup']:.1f}x" in Path("out.svg").read_text()


def test_several_suites_run_once_each_and_share_a_plot(command):
    run = command("bench lu-factor cholesky lu-factor --shape 2x4 --dtype float32 --json - --plot out.svg")
    assert [series["suite"] for series in json.loads(run.output)["series"]] == ["lu-factor", "cholesky"]
    assert all(f"{name}, float32" in Path("out.svg").read_text() for name in ("lu-factor", "cholesky"))


def test_json_alone_on_standard_output_and_a_shape_that_does_not_fit(command):
    run = command("bench cholesky --shape 1x9999999 --shape 2x4 --dtype float64 --json -")
    assert run.remarks[-1] == "trilith: cholesky 1x9999999 float64 does not fit in memory, and is left out"
    (series,) = json.loads(run.output)["series"]
    assert len(series["cases"]) == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("fft", "no suite 'fft'; choose among cholesky"),
        ("cholesky fft", "no suite 'fft'"),
        ("cholesky --shape 512", "needs batch x n, such as 4096x32"),
        ("--shape 0x4", "needs batch x n"),
        ("--dtype int8", "has float32, float64, bfloat16"),
        ("gemm --shape 2x64 --dtype float64", "no part takes such a --shape"),
        ("graph-host --device cpu", "needs a GPU"),
        ("--json missing/out.json", "there is no folder"),
        ("--json .", "not a regular file"),
        ("--json out.svg --plot out.svg", "a file of its own"),
        ("--plot out.doc", "must end in one of .png"),
    ],
)
def test_a_bad_request_is_refused_before_any_timing(command, monkeypatch, arguments, cause):
    monkeypatch.delattr("trilith._cli.bench.measure")
    run = command(f"bench {arguments}")
    assert run.status == 1
    (remark,) = run.remarks
    assert cause in remark


@pytest.mark.parametrize(("family", "shapes"), [("gemm", "48 --shape 2x16 --shape 16x32x32"), ("blas", "48")])
def test_every_part_of_a_family_runs_and_is_as_accurate_as_its_rival(command, family, shapes):
    report = json.loads(command(f"bench {family} --shape {shapes} --json -").output)
    expected = [suite.name for suite in SUITES for _ in suite.dtypes if suite.name.startswith(family)]
    assert [series["suite"] for series in report["series"]] == expected
    for series in report["series"]:
        ours, theirs = series["cases"][0]["errors"].values()
        assert ours <= 2 * theirs < 5e-3


def test_the_transformer_operators_are_one_series_and_as_accurate_as_their_rivals(command):
    (series,) = json.loads(command("bench nn --json -").output)["series"]
    names = [case["shape"]["case"].split()[0] for case in series["cases"]]
    assert [f"nn-{name}" for name in dict.fromkeys(names)] == [suite.name for suite in NN_SUITES]
    for name, case in zip(names, series["cases"], strict=True):
        ours, theirs = case["errors"]["trilith"], case["errors"]["torch.compile"]
        assert ours <= 2 * theirs + 1e-3 < 0.1
        assert ("SDPA" in case["errors"]) == name.startswith("attention")
        assert case["errors"].get("SDPA", 0) < 0.01


def test_cholesky_s_other_suites_go_by_their_own_names(command):
    (general,) = json.loads(command("bench cholesky-general --json -").output)["series"]
    assert all(case["errors"]["trilith"] < 2.5e-7 for case in general["cases"])
    (fast,) = json.loads(command("bench cholesky-fast --shape 2x40 --json -").output)["series"]
    assert 1e-3 < fast["cases"][0]["errors"]["trilith"] < 1  # in units of n eps


def test_apps_have_the_overrides_for_trilith_s_turns_alone(command, dropin_device, any_size_pays, monkeypatch):
    def step(model):
        are_registered.append(any(override._library for override in OVERRIDES))
        return training_step(model)

    are_registered, training_step = [], exact_gp.training_step
    monkeypatch.setattr(exact_gp, "training_step", step)
    monkeypatch.setattr(timing, "_MAX_ROUNDS", 3)
    run = command(f"bench apps-gp --shape 2x12 --device {dropin_device} --json out.json")
    assert are_registered == [False, *[True, True, False, False] * 4, True, False]
    assert rerouted_calls()["torch.linalg.cholesky_ex"] == 9
    (case,) = json.loads(Path("out.json").read_text())["series"][0]["cases"]
    assert all(error < 1e-5 for errors in (case["errors"], case["other_errors"]["loss"]) for error in errors.values())
    assert "in loss" in run.output


def test_every_app_runs_and_is_as_accurate_as_pytorch(command):
    report = json.loads(command("bench apps --shape 1x40 --shape 40 --shape 30x4x2 --json -").output)
    assert [series["suite"] for series in report["series"]] == [suite.name for suite in APPS_SUITES]
    for series in report["series"]:
        ours, theirs = series["cases"][0]["errors"].values()
        assert ours <= 2 * theirs + 1e-6 < 1e-4


@pytest.mark.parametrize("name", [suite.name for suite in SPECTRA_SUITES])
def test_each_suite_of_spectra_checks_ours_and_its_rivals(command, quick_device, name):
    shapes = "3x40x5 --shape 1x5x40" if name.startswith("svd") else "3x24 --shape 1x43"
    for series in json.loads(command(f"bench {name} --shape {shapes} --device {quick_device} --json -").output)[
        "series"
    ]:
        errors = [case["errors"] for case in series["cases"]]
        assert [len(each) for each in errors] == {"eigh": [2, 3], "svd": [2, 2], "spectra": [3, 3]}[name.split("-")[0]]
        assert all(error < (1e-4 if series["dtype"] == "float32" else 1e-12) for x in errors for error in x.values())


def test_a_slow_contender_takes_one_input_a_round(monkeypatch):
    monkeypatch.setattr(timing, "_MAX_ROUNDS", 3)
    monkeypatch.setattr(timing, "_host_seconds", lambda run, _: len(run()))
    seen = {"quick": [], "slow": []}
    calls = {name: inputs.append for name, inputs in seen.items()}
    assert timing.median_seconds(calls, [1, 2], torch.device("cpu"), slow=["slow"]) == {"quick": 1, "slow": 1}
    assert seen == {"quick": [1, 2] * 4, "slow": [1] * 4}


def test_thin_products_are_of_vectors_and_of_a_matrix_with_itself(command):
    (series,) = json.loads(command("bench gemm-thin --device cpu --json -").output)["series"]
    assert [case["errors"]["trilith"] < 1e-5 for case in series["cases"]] == [True] * 4
    (thin,) = (suite for suite in SUITES if suite.name == "gemm-thin")
    pairs = [thin.workload(shape, torch.float32, torch.device("cpu")).inputs[0] for shape in thin.cpu_shapes]
    assert [(a.ndim, b.ndim) for a, b in pairs] == [(1, 1), (2, 1), (1, 2), (2, 2)]
    assert [a.data_ptr() == b.data_ptr() for a, b in pairs] == [False, False, False, True]


def test_the_sweep_has_a_table_for_each_type_and_reaches_every_operator(
    command, dropin_device, any_size_pays, monkeypatch
):
    monkeypatch.setattr(timing, "_MAX_CALLS", 1)
    monkeypatch.setattr(timing, "_MAX_ROUNDS", 3)
    run = command(f"bench sweep --shape 3x4x2 --shape 3x4x5x3 --shape 2x3x4x5x4 --device {dropin_device} --json -")
    single, double = json.loads(run.output)["series"]
    assert [f"sweep-{case['shape']['case'].split()[0]}" for case in single["cases"]] == [x.name for x in SWEEP_SUITES]
    assert all(0 < case["errors"]["trilith"] < 1e-4 for case in single["cases"])
    assert [case["errors"]["trilith"] < 1e-12 for case in double["cases"]] == [True] * 14
    assert set(rerouted_calls()) == {x.route.name for x in OVERRIDES if not x.route.name.endswith("_")}


@pytest.mark.parametrize(
    ("ours", "stock", "is_a_loss"), [(17, 10, False), (19, 10, True), (1040, 1000, False), (1060, 1000, True)]
)
def test_the_sweep_names_the_cases_that_lose(command, monkeypatch, ours, stock, is_a_loss):
    monkeypatch.setattr("trilith._bench.suite.median_seconds", lambda *_: {"trilith": ours / 1e6, "torch": stock / 1e6})
    run = command("bench sweep-mm --shape 2x3x4x1 --device cpu")
    assert f"{int(is_a_loss)} of 1 cases are slower than torch" in run.output
    assert (f"SLOWER: mm 2x3x4x1 takes {ours}" in run.output) == is_a_loss


def test_graphs_give_their_rivals_results(command, quick_device):
    run = command(f"bench graph --shape 3x32x2 --device {quick_device} --json -")
    on_gpu = quick_device == "cuda"
    assert on_gpu or run.remarks == ["trilith: graph-host 3x32x2 float32 is left out: only a GPU replays a graph"]
    all_errors = [series["cases"][0]["errors"] for series in json.loads(run.output)["series"]]
    assert list(map(len, all_errors)) == ([3, 3, 2] if on_gpu else [2, 2])
    for errors in all_errors:
        (shared,) = set(errors.values())
        assert shared < 1e-6


def test_the_policy_and_its_rival_give_the_same_actions(command):
    report = json.loads(command("bench pi05-network pi05-infer --device cpu --json -").output)
    errors = [list(series["cases"][0]["errors"].values()) for series in report["series"]]
    (bf16, compiled), (fp16, _), (fp8, _), (inferred, sampled) = errors
    assert 0 < fp16 < bf16 < 1.5 * compiled < fp8 < 0.1
    assert max(inferred, sampled) < 0.1


@pytest.mark.parametrize("stack", ["vision", "prefix", "expert"])
def test_each_stage_of_the_policy_gives_its_rival_s_result(command, monkeypatch, stack):
    monkeypatch.setattr(timing, "_MAX_ROUNDS", 3)
    report = json.loads(command(f"bench pi05-{stack} --device cpu --json -").output)
    (bf16, compiled), (fp8, _) = (series["cases"][0]["errors"].values() for series in report["series"])
    assert 0 < bf16 < 1.5 * compiled < fp8 < 0.2


def errors_in(report):
    return {series["suite"]: [case["errors"]["trilith"] for case in series["cases"]] for series in report["series"]}


def test_hard_matrices_show_breakdowns_and_the_condition_s_effect(command, quick_device):
    run = command(f"bench hard --shape 64x100 --shape 64x999999999 --device {quick_device} --json -")
    errors = errors_in(json.loads(run.output))
    assert errors["hard-breakdown"] == errors["hard-breakdown-fast"] == [0, 1]
    assert 0 < errors["hard-spectrum-fast"][0] < 1e-4
    assert errors["hard-spectrum-fast"][1] is None


def test_wide_ranges_are_as_accurate_as_ordinary_ones(command, quick_device):
    errors = errors_in(
        json.loads(command(f"bench wide --shape 64 --shape 2x64 --device {quick_device} --json -").output)
    )
    assert 0 < errors["wide-gemm"][0] < 2e-6
    assert 0 < errors["wide-cholesky"][0] < 2.5e-7


def test_real_matrices_are_one_series_with_the_log_determinant_s_error(command, quick_device):
    (series,) = json.loads(command(f"bench real --shape 30 --shape 99x100 --device {quick_device} --json -").output)[
        "series"
    ]
    assert len(series["cases"]) == 3
    for case in series["cases"]:
        assert 0 < case["errors"]["trilith"] < 2.5e-7
        assert 0 < case["other_errors"]["logdet"]["trilith"] < 1e-2


def test_a_narrow_window_breaks_no_number(command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    run = command("bench real-cancer --device cpu --json out.json")
    (case,) = json.loads(Path("out.json").read_text())["series"][0]["cases"]
    assert f"{case['other_errors']['logdet']['torch']:.1e}" in run.output


def test_the_host_s_suites_give_right_results_and_leave_the_cache_s_folder_set(command, quick_device):
    folder = os.environ["TRILITH_CACHE_DIR"]
    report = json.loads(command(f"bench host --shape 16 --shape 2x4 --device {quick_device} --json -").output)
    *products, firsts = (series["cases"][0]["errors"] for series in report["series"])
    assert [0 < errors["trilith"] < 3e-7 for errors in products] == [True] * 2
    assert [0 < error < 1e-5 for error in firsts.values()] == [True] * 3  # a forward error grows with the condition
    assert os.environ["TRILITH_CACHE_DIR"] == folder


def test_a_timed_compilation_finds_no_kernels_but_still_the_self_check_s_records(monkeypatch, tmp_path):
    monkeypatch.setenv("TRILITH_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CUDA_CACHE_DISABLE", "0")
    disk_cache.cached("key", lambda: b"old")
    monkeypatch.setattr(disk_cache, "directory", disk_cache.directory)  # so that it is put back
    first_call._hide_kernels(tmp_path / "empty")
    assert (disk_cache.cached("key", lambda: b"new"), disk_cache.root()) == (b"new", tmp_path)
    assert os.environ["CUDA_CACHE_DISABLE"] == "1"


def test_a_real_matrix_is_not_reported_under_a_larger_order_than_it_has(command):
    run = command("bench real-cancer --shape 31 --device cpu")
    assert run.status == 1
    assert run.remarks[0].endswith("is left out: n is 31, but this matrix has only 30 rows")
