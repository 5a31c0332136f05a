"""Public data for the examples, in float64 on the CPU."""

from pydoc_data.topics import topics

import torch
from statsmodels.datasets import co2, macrodata, randhie
from torch import Tensor
from torch.nn import functional


def co2_record() -> tuple[Tensor, Tensor]:
    """Years since March 1958, and the standardised level of CO2 at Mauna Loa in 2225 weeks.

    The measurements are Keeling and Whorf's (Scripps Institution of Oceanography), as statsmodels ships them.
    """
    record = co2.load().data["co2"].dropna()
    years = torch.tensor((record.index - record.index[0]).days.to_numpy() / 365.25)
    return years, _standardised(torch.tensor(record.to_numpy()))


def doctor_visits() -> tuple[Tensor, Tensor]:
    """For 20,190 person-years, shuffled: nine features in [0, 1], and the standardised log(1 + visits to a doctor).

    They are from the RAND Health Insurance Experiment, in Cameron and Trivedi's extract, as statsmodels ships it.
    """
    study = randhie.load()
    features, visits = (torch.tensor(table.to_numpy(float)) for table in (study.exog, study.endog))
    order = torch.randperm(len(visits), generator=torch.Generator().manual_seed(0))
    return (features / features.amax(0))[order], _standardised(visits.log1p())[order]


def us_economy() -> Tensor:
    """Twelve standardised series over 203 quarters from 1959.

    They are from the Federal Reserve Bank of St. Louis and the Bureau of Labor Statistics, as statsmodels ships them.
    """
    return _standardised(torch.tensor(macrodata.load().data.drop(columns=["year", "quarter"]).to_numpy()))


def handwritten_digits() -> tuple[Tensor, Tensor]:
    """1797 images of 64 pixels in [0, 1], and their labels.

    They are from UCI's optical digits (Alpaydin and Kaynak), as scikit-learn ships them.
    """
    from sklearn.datasets import load_digits

    digits = load_digits()
    return torch.tensor(digits.data) / 16, torch.tensor(digits.target)


def _standardised(columns: Tensor) -> Tensor:
    return (columns - columns.mean(0)) / columns.std(0)


def gpt2_hessian() -> Tensor:
    """What GPTQ factors for `h.2.mlp.c_proj` of OpenAI's GPT-2: 4096 tokens of Python's help, and 1% damping."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from tokenizers import Tokenizer

    weights = load_file(hf_hub_download("openai-community/gpt2", "model.safetensors"))
    tokenizer = Tokenizer.from_file(hf_hub_download("openai-community/gpt2", "tokenizer.json"))
    tokens = torch.tensor(tokenizer.encode("".join(topics.values())).ids[:4096]).view(4, 1024)

    def dense(name: str, x: Tensor) -> Tensor:
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def normed(name: str, x: Tensor) -> Tensor:
        return functional.layer_norm(x, (768,), weights[f"{name}.weight"], weights[f"{name}.bias"])

    stream = weights["wte.weight"][tokens] + weights["wpe.weight"]
    for layer in ("h.0", "h.1", "h.2"):
        q, k, v = dense(f"{layer}.attn.c_attn", normed(f"{layer}.ln_1", stream)).view(4, 1024, 3, 12, 64).unbind(2)
        heads = functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=True)
        stream = stream + dense(f"{layer}.attn.c_proj", heads.transpose(1, 2).flatten(2))
        hidden = functional.gelu(dense(f"{layer}.mlp.c_fc", normed(f"{layer}.ln_2", stream)), approximate="tanh")
        stream = stream + dense(f"{layer}.mlp.c_proj", hidden)

    inputs = hidden.flatten(0, 1).double()
    hessian = 2 * inputs.T @ inputs / len(inputs)
    return hessian + 0.01 * hessian.diagonal().mean() * torch.eye(3072)
