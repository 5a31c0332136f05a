import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import checkpoints, real_data
from support.processes import output_of, start_python, start_torchrun

import trilith

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_every_example_has_a_test():
    assert all(f"test_{path.stem}" in globals() for path in ROOT.glob("examples/[!_]*.py"))


def test_co2_gaussian_process():
    output = output_of(start_python(ROOT / "examples/co2_gaussian_process.py"))
    assert output.startswith("Running on the GPU" if torch.cuda.is_available() else "Running on the CPU")
    error, log_likelihood = map(float, re.search(r"trilith float32 .* ms +(\S+) +(\S+)", output).groups())
    assert error < 2.5e-7
    assert log_likelihood == pytest.approx(1215.29, abs=0.05)


def test_sharded_gaussian_process():
    output = output_of(start_torchrun(2, ROOT / "examples/sharded_gaussian_process.py", "701"))
    first, *_, last = map(float, re.findall(r"loss (\S+)", output))
    noise, error = map(float, re.search(r"noise (\S+) .* predictions (\S+)", output).groups())
    assert last < first - 0.2
    assert noise == pytest.approx(0.3, abs=0.04)
    assert error < 0.1


def test_raw_pointers():
    output = output_of(start_python(ROOT / "examples/raw_pointers.py"))
    assert float(output.split()[-1]) < 1e-5 if torch.cuda.is_available() else "no CUDA GPU" in output


@pytest.fixture
def errors_printed_by(monkeypatch, capsys):
    """Runs an example in this process, which has imported its libraries. Returns the errors in each row of a table."""

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return np.array([row.split() for row in re.findall(r" ms (.*)", capsys.readouterr().out)], dtype=float)

    return run


def test_gpytorch_training(errors_printed_by):
    errors = errors_printed_by("gpytorch_training.py")
    assert errors.shape == (4, 2)
    assert (errors < 1e-3).all()


def test_botorch_fit(errors_printed_by):
    (stock,), (ours,) = errors_printed_by("botorch_fit.py")
    assert ours == pytest.approx(stock, rel=1e-4)
    assert ours < 1.1  # the visits are standardised, and mostly chance


def test_gptq_factor(errors_printed_by, tmp_path):
    np.save(tmp_path / "hessian.npy", real_data.digits_pixel_covariance() + 0.1 * torch.eye(64))
    stock, *ours = errors_printed_by("gptq_factor.py", tmp_path / "hessian.npy")
    assert len(ours) == 2
    assert max(ours) <= 2 * stock + 1e-6 < 1e-4


def test_gptq_factor_of_gpt2(errors_printed_by, gpt2_hessian_file):
    stock, *ours = errors_printed_by("gptq_factor.py", gpt2_hessian_file)
    assert max(ours) <= min(2 * stock + 1e-6, 1e-3)


def test_kalman_filters(errors_printed_by):
    stock, ours = errors_printed_by("kalman_filters.py")
    assert ours <= 2 * stock + 1e-6 < 1e-4


def test_regression(errors_printed_by):
    normal_equations, stock, ours = errors_printed_by("regression.py")
    assert ours <= min(5 * stock + 1e-6, normal_equations / 10)


def test_pca(errors_printed_by):
    stock, ours = errors_printed_by("pca.py")
    assert (ours <= np.minimum(5 * stock + 1e-6, 1e-4)).all()


def test_shampoo(errors_printed_by):
    stock, ours = errors_printed_by("shampoo.py")
    assert ours <= min(5 * stock + 1e-6, 1e-3)


def test_robot_policy(monkeypatch, capsys, tmp_path):
    folder = checkpoints.LerobotPipeline().save(tmp_path, num_inference_steps=2)
    monkeypatch.setattr(sys, "argv", ["robot_policy.py", str(folder)])
    runpy.run_path(str(ROOT / "examples/robot_policy.py"), run_name="__main__")
    assert 0 < float(capsys.readouterr().out.split()[-1]) < 0.1


def test_kalman_step(errors_printed_by):
    stock, ours = errors_printed_by("kalman_step.py")
    assert ours <= 2 * stock + 1e-6 < 1e-4


def test_tiled_cholesky(errors_printed_by):
    one_stream, several, whole = errors_printed_by("tiled_cholesky.py")
    assert one_stream == several <= 2 * whole + 1e-6 < 1e-5


def test_diamond(capsys):
    runpy.run_path(str(ROOT / "examples/diamond.py"))
    output = capsys.readouterr().out
    assert output.count("->") == 4
    assert [float(error) < 1e-6 for error in re.findall(r"error (\S+)", output)] == [True, True]


def anchors_of(page):
    """As GitHub makes them."""
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manual_s_code_runs_and_its_links_lead_somewhere(page):
    text = page.read_text()
    for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(code, {})
    assert all((page.parent / link).exists() for link in re.findall(r"\]\(([^)#:]+)[)#]", text))
    for link, anchor in re.findall(r"\]\(([^)#:]*)#([^)]*)\)", text):
        assert anchor in anchors_of(page.parent / (link or page.name)), f"{link}#{anchor}"


@pytest.mark.parametrize("space", [trilith, trilith.blas, trilith.graph, trilith.linalg, trilith.nn, trilith.pi05])
def test_every_public_name_is_in_the_manual(space):
    words = {word for page in PAGES for word in re.findall(r"\w+", page.read_text())}
    assert set(space.__all__) <= words
