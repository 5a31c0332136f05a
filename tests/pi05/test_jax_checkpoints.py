import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import checkpoints, jax_checkpoints
from support.jax_checkpoints import BLOCKS, LAYERS, USUAL_RANKS
from support.processes import output_of, start_python

from trilith import ArgumentError
from trilith.pi05 import CheckpointError, Policy
from trilith.pi05._checkpoint import orbax, orbax_reader
from trilith.pi05._checkpoint.openpi_jax import converted

OPTIONS = {"chunk": 2, "steps": 2, "dtype": "fp32", "device": "cpu"}
LIBERO = OPTIONS | {"openpi_config": "pi05_libero"}

# The start of the last action, from Pi0.sample_actions of openpi 15a9616 in float32, on the same arrays and inputs.
# For ranks 4 and 6, alpha was 8 and 3, in attention and in the feed-forward alike.
OPENPI_S_ACTIONS = {
    (0, 0): [1.244175, -0.040218, -0.148232, -1.239587, -0.310852, 0.783311, 0.007522, -0.60813],
    USUAL_RANKS: [1.174059, 0.018811, -0.170602, -1.259554, -0.42286, 0.722829, -0.013664, -0.590116],
    (4, 6): [1.235601, -0.038385, -0.177409, -1.174698, -0.399333, 0.686207, 0.060519, -0.753012],
}
Q = f"{LAYERS}/attn/q_einsum"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("jax")
    two_devices = {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    path = {"PYTHONPATH": os.pathsep.join(sys.path)}
    output_of(start_python("-P", jax_checkpoints.__file__, root, env=os.environ | two_devices | path))
    for folder in root.iterdir():
        statistics = folder / "assets/physical-intelligence/libero/norm_stats.json"
        checkpoints.write_json(statistics, checkpoints.openpi_statistics(8, 7))
        (folder / "tokenizer.model").write_bytes(checkpoints.tokenizer_model())
    return root


@pytest.fixture
def trained(saved, tmp_path):
    return shutil.copytree(saved / "trained", tmp_path / "trained")


def tensors(ranks):
    return {name: torch.from_numpy(array) for name, array in jax_checkpoints.arrays(ranks).items()}


def actions_of(policy):
    return policy.sample(*map(torch.from_numpy, jax_checkpoints.inputs())).cpu()


def assert_gives_openpi_s_actions(policy, ranks, error=5e-5):
    np.testing.assert_allclose(actions_of(policy)[-1, :8], OPENPI_S_ACTIONS[ranks], atol=error, rtol=0)


def test_a_lora_fine_tune_from_two_devices_with_jax_in_another_process(saved, monkeypatch):
    """Its frozen weights are BF16, which holds these numbers exactly, and which must not round the frequencies."""
    environments, start = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: environments.append(k["env"]) or start(*a, **k))
    monkeypatch.setenv("JAX_PLATFORMS", "cuda")
    monkeypatch.setitem(sys.modules, "jax", None)
    policy = Policy.load(saved / "trained", **LIBERO)
    assert [(each["JAX_PLATFORMS"], each["CUDA_VISIBLE_DEVICES"]) for each in environments] == [("cpu", "")]
    assert_gives_openpi_s_actions(policy, USUAL_RANKS)
    assert policy.infer(checkpoints.libero_observation())["actions"].shape == (2, 7)


def test_a_release_in_the_hub_s_cache_of_links(saved, hub):
    """The hub is out of reach, as it may be for a robot."""
    folder = hub("someone/jax")
    shutil.copytree(saved / "released", folder, copy_function=os.symlink, dirs_exist_ok=True)
    assert_gives_openpi_s_actions(Policy.load("someone/jax", **LIBERO), (0, 0))
    for path in (folder / "params").glob("*/"):
        shutil.rmtree(path)
    with pytest.raises(CheckpointError, match="the hub did not give params of someone/jax"):
        Policy.load("someone/jax", **LIBERO)


def test_only_attention_s_adapters_are_scaled_and_other_ranks_need_their_scales():
    assert_gives_openpi_s_actions(Policy.from_state_dict(converted(tensors((4, 6)), (2, 0.5)), **OPTIONS), (4, 6))
    for ranks in (4, 32), (0, 16):
        with pytest.raises(CheckpointError, match=r"give lora_scales: .* has rank (4|16), where"):
            converted(tensors(ranks), None)
    assert converted(tensors((0, 32)), None).keys() == converted(tensors((16, 0)), None).keys()


@pytest.mark.gpu
def test_merged_weights_on_the_gpu():
    policy = Policy.from_state_dict(converted(tensors(USUAL_RANKS), None), chunk=2, steps=2, dtype="fp16")
    assert_gives_openpi_s_actions(policy, USUAL_RANKS, error=5e-3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"state_proj/kernel": (32, 32)}, "they are pi0, not pi0.5"),
        (dict.fromkeys(f"action_{end}_proj/{part}" for end in ("in", "out") for part in ("kernel", "bias")), "FAST"),
        ({"time_mlp_in/bias": None}, "lack time_mlp_in/bias$"),
        ({"value_head/kernel": (32, 1)}, "hold value_head/kernel, which"),
        ({f"{BLOCKS}/MlpBlock_0/Dense_0/lora_a": (2, 144, 4)}, "hold .*Dense_0/lora_a, which"),
        ({f"{Q}/lora_b": None}, "lack .*q_einsum/lora_b$"),
        ({f"{Q}/lora_a": (2, 16, 64, 16)}, "adapter of .*q_einsum/w has shapes"),
        ({f"{Q}/lora_b": ()}, "adapter of .*q_einsum/w has shapes"),
        ({f"{Q}/w": (8, 64, 16)}, r"q_einsum/w has shape \(8, 64, 16\), but \(layers, heads, in, size\)"),
        ({f"{LAYERS}/attn/kv_einsum/w": (2, 2, 2, 64, 16)}, r"but \(layers, 2, 1, in, size\)"),
        ({f"{BLOCKS}/MultiHeadDotProductAttention_0/key/kernel": (2, 144, 4, 36)}, r"but \(layers, in, heads, 72\)"),
        ({f"{LAYERS}/pre_ffw_norm/scale": (1, 64)}, "lack .*layers.1.post_attention_layernorm"),
        ({"action_in_proj/kernel": (14, 32)}, r"action_in_proj.weight has shape \(32, 14\)"),
    ],
)
def test_other_weights_are_named(changes, message):
    arrays = {name: tensor for name, tensor in tensors(USUAL_RANKS).items() if name not in changes}
    arrays |= {name: torch.zeros(shape) for name, shape in changes.items() if shape is not None}
    with pytest.raises(CheckpointError, match=message):
        Policy.from_state_dict(converted(arrays, None), **OPTIONS)


@pytest.mark.parametrize(("name", "pattern"), [("trained", "ocdbt.process_0/d/*"), ("in_pieces", "*.linear/0.0.1")])
def test_a_missing_piece_is_never_read_as_zeros(saved, tmp_path, name, pattern):
    folder = shutil.copytree(saved / name, tmp_path / name)
    max((folder / "params").glob(pattern), key=lambda path: path.stat().st_size).unlink()
    with pytest.raises(CheckpointError, match=r"^Orbax cannot read .* may be missing, .*PaliGemma[^\n]*$"):
        Policy.load(folder, **LIBERO)


@pytest.mark.parametrize(
    ("program", "message"),
    [
        ("""print('[["a"], "float32", [9]]', flush=True); import os; os.kill(os.getpid(), 9)""", "memory run out"),
        ("""print('[["params", "step"], "int32", []]', flush=True); import time; time.sleep(99)""", "step is int32"),
        ("import a_part_of_jax", r"does not start: .*\[jax\]"),
    ],
)
def test_a_reader_that_fails(monkeypatch, tmp_path, program, message):
    (tmp_path / "reader.py").write_text(program)
    monkeypatch.setattr(orbax_reader, "__file__", str(tmp_path / "reader.py"))
    with pytest.raises(CheckpointError, match=message):
        orbax.read_arrays(tmp_path)


def test_what_small_files_show_is_refused_before_any_array_is_read(saved, trained, openpi_folder, monkeypatch):
    monkeypatch.delattr(orbax, "read_arrays")
    for folder, options, message in [
        (trained, {}, "needs chunk, state_in_prompt, relative_actions"),
        (trained, LIBERO | {"lora_merged": True}, "whose adapters are merged here"),
        (trained, LIBERO | {"lora_scales": [1]}, "a pair of finite numbers"),
        (saved / "released", LIBERO | {"lora_scales": [1, 1]}, "has no adapters"),
        (openpi_folder, LIBERO | {"lora_scales": [1, 1]}, "is not a JAX checkpoint"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            Policy.load(folder, **options)
    shutil.rmtree(trained / "assets")
    with pytest.raises(CheckpointError, match="needs norm_stats"):
        Policy.load(trained, **LIBERO)
    listing = trained / "params/_METADATA"
    for content, message in [
        (listing.read_text().replace("time_mlp_in", "state_proj"), "pi0, not"),
        (listing.read_text()[:-9], "_METADATA is not valid JSON"),
        ('{"tree_metadata": {"a": 1}}', "not Orbax's list"),
    ]:
        listing.write_text(content)
        with pytest.raises(CheckpointError, match=message):
            Policy.load(trained, **LIBERO)
    listing.unlink()
    with pytest.raises(CheckpointError, match=r"no file .*_METADATA"):
        Policy.load(trained, **LIBERO)


def test_without_orbax_the_extra_is_named(saved, monkeypatch):
    monkeypatch.setitem(sys.modules, "orbax", None)
    with pytest.raises(ImportError, match=r"needs orbax: .*\[jax\]"):
        Policy.load(saved / "released", **LIBERO)
