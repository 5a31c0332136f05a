import pytest
import torch
from huggingface_hub import constants
from support import checkpoints

from trilith.pi05 import _sampler


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    """No test reaches the hub. This makes a folder in its cache, which the hub's own client then finds."""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))

    def folder_for(name, tag="main"):
        revision = tag.encode().hex().ljust(40, "a")
        model = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
        (model / "snapshots" / revision).mkdir(parents=True)
        (model / "refs").mkdir(exist_ok=True)
        (model / "refs" / tag).write_text(revision)
        return model / "snapshots" / revision

    return folder_for


@pytest.fixture
def network(monkeypatch):
    """Stands in for the network: it notes what it is given, and returns the noise as the actions."""

    class Echo:
        prepared = set()  # noqa: RUF012

        def __init__(self, weights, **options):
            Echo.weights, Echo.options = weights, options

        def sample(self, images, tokens, noise, held=None):
            Echo.images, Echo.tokens = images.cpu(), tokens.tolist()
            Echo.prompt = tokenizer.decode(Echo.tokens)
            Echo.held = held
            return noise.clone()

        def prepare(self, views, tokens, is_widened=False, holds_actions=False):
            Echo.prepared.add((views, tokens))

    tokenizer = checkpoints.tokenizer()
    monkeypatch.setattr(_sampler, "Network", Echo)
    return Echo


@pytest.fixture
def lerobot_folder(tmp_path):
    return checkpoints.LerobotPipeline().save(tmp_path / "lerobot")


@pytest.fixture
def openpi_folder(tmp_path):
    return checkpoints.save_openpi(tmp_path / "openpi")


@pytest.fixture
def noise():
    return torch.randn(checkpoints.CHUNK, 32)
