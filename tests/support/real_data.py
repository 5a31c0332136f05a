"""Matrices from public data, in float64 on the CPU."""

from pydoc_data.topics import topics

import torch
from sklearn import datasets
from statsmodels.datasets import co2
from torch.nn import functional

from support.matrices import rbf


def co2_kernel(noise):
    """Weekly CO2 at Mauna Loa (Keeling and Whorf), with a length scale of one year."""
    weeks = co2.load().data["co2"].dropna().index
    return rbf(torch.tensor((weeks - weeks[0]).days.to_numpy() / 365.25)[:, None], 1.0, noise)


def digits_kernel():
    """UCI's optical digits (Alpaydin and Kaynak)."""
    return rbf(torch.tensor(datasets.load_digits().data) / 16, 3.0, 1e-4)


def digits_pixel_covariance():
    """Singular: the first pixel is always blank."""
    return torch.tensor(datasets.load_digits().data).T.cov()


def breast_cancer_covariance():
    """The Wisconsin data (Wolberg, Street and Mangasarian). Its diagonal spans eleven decades."""
    return torch.tensor(datasets.load_breast_cancer().data).T.cov()


def gpt2_hessian():
    """What GPTQ factors for `h.2.mlp.c_proj` of OpenAI's GPT-2: 4096 tokens of Python's help, and 1% damping."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from tokenizers import Tokenizer

    weights = load_file(hf_hub_download("openai-community/gpt2", "model.safetensors"))
    tokenizer = Tokenizer.from_file(hf_hub_download("openai-community/gpt2", "tokenizer.json"))
    tokens = torch.tensor(tokenizer.encode("".join(topics.values())).ids[:4096]).view(4, 1024)

    def dense(name, x):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def normed(name, x):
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
