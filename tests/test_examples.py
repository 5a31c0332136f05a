import re
from pathlib import Path

import pytest
import torch
from support.processes import output_of, start_python

ROOT = Path(__file__).parents[1]


def test_every_example_has_a_test():
    assert all(f"test_{path.stem}" in globals() for path in ROOT.glob("examples/*.py"))


def test_co2_gaussian_process():
    output = output_of(start_python(ROOT / "examples/co2_gaussian_process.py"))
    assert output.startswith("Running on the GPU" if torch.cuda.is_available() else "Running on the CPU")
    error, log_likelihood = map(float, re.search(r"trilith float32 .* ms +(\S+) +(\S+)", output).groups())
    assert error < 2.5e-7
    assert log_likelihood == pytest.approx(1215.29, abs=0.05)


def test_raw_pointers():
    output = output_of(start_python(ROOT / "examples/raw_pointers.py"))
    assert float(output.split()[-1]) < 1e-5 if torch.cuda.is_available() else "no CUDA GPU" in output


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_the_manual_s_code_runs_and_its_links_lead_somewhere(page):
    text = page.read_text()
    for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(code, {})
    assert all((page.parent / link).exists() for link in re.findall(r"\]\(([^)#:]+)[)#]", text))
