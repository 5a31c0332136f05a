import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support import checkpoints
from support.checkpoints import CHUNK, libero_observation, tiny_weights
from support.oracle import random_inputs

from trilith import ArgumentError
from trilith.pi05 import CheckpointError, Policy, PolicyWarning
from trilith.pi05._files import read_tensors
from trilith.pi05._random import TINY

FP8 = {"dtype": "fp8", "steps": 2}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A checkpoint's folder, its calibration, and the policy that made it."""
    folder = checkpoints.LerobotPipeline().save(tmp_path_factory.mktemp("calibrated"))
    policy = Policy.load(folder, **FP8)
    policy.calibrate(libero_observation(seed) for seed in range(2))
    policy.save_calibration(folder / "scales.safetensors")
    return folder, folder / "scales.safetensors", policy


def test_a_saved_calibration_gives_the_same_actions(saved, noise):
    folder, file, policy = saved
    loaded = Policy.load(folder, **FP8, calibration=file)
    ours, theirs = (each.infer(libero_observation(5), noise=noise)["actions"] for each in (loaded, policy))
    np.testing.assert_array_equal(ours, theirs)
    inputs = random_inputs(TINY, 2, 9, CHUNK)
    bare = Policy.from_state_dict(tiny_weights(), chunk=CHUNK, **FP8, calibration=file)
    assert bare.sample(*inputs).equal(policy.sample(*inputs))
    with pytest.raises(ArgumentError, match="3 views, but the calibration's samples had 2"):
        bare.sample(*random_inputs(TINY, 3, 9, CHUNK))


@pytest.mark.parametrize(
    ("name", "cause"),
    [("model.safetensors", "be lost"), ("config.json", "be lost"), ("no/scales", "no folder"), (".", "not a regular")],
)
def test_saving_to_a_wrong_place_loses_nothing(saved, name, cause):
    folder, _, policy = saved
    before = {file: file.read_bytes() for file in folder.iterdir()}
    with pytest.raises(ArgumentError, match=cause):
        policy.save_calibration(folder / name)
    assert {file: file.read_bytes() for file in folder.iterdir()} == before


@pytest.mark.parametrize("bytes_kept", [0, -100, None])
def test_saving_replaces_an_earlier_calibration_and_keeps_it_private(saved, tmp_path, bytes_kept):
    _, file, policy = saved
    (earlier := tmp_path / "earlier").write_bytes(file.read_bytes()[:bytes_kept])
    earlier.chmod(0o600)
    policy.save_calibration(earlier)
    assert read_tensors(earlier)[1] == read_tensors(file)[1]
    assert earlier.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    "option",
    [
        {"steps": 3},
        {"chunk": 5},
        {"round_frequencies": True},
        {"state_in_prompt": False},
        {"pad_state": True},
        {"image_padding": -3},
        {"norm_stats": {"state": checkpoints.statistics(9), "actions": checkpoints.statistics(7)}},
    ],
)
def test_a_calibration_is_tied_to_the_options(saved, option):
    folder, file, _ = saved
    with pytest.raises(CheckpointError, match=f"was made with {next(iter(option))} "):
        Policy.load(folder, **FP8 | option, calibration=file)


def test_a_calibration_is_tied_to_every_weight(saved):
    changed = tiny_weights()["time_mlp_in.weight"].clone()
    changed[17, 3] += 1e-6
    with pytest.raises(CheckpointError, match="was made with weights"):
        Policy.from_state_dict(
            tiny_weights() | {"time_mlp_in.weight": changed}, chunk=CHUNK, **FP8, calibration=saved[1]
        )


def test_warming_up_takes_only_the_calibrated_numbers_of_views(saved, network):
    folder, file, _ = saved
    Policy.from_state_dict(tiny_weights(), chunk=CHUNK, **FP8, calibration=file).warm_up()
    assert {views for views, _ in network.prepared} == {2}
    with pytest.raises(ArgumentError, match="1 views, but the calibration's samples had 2"):
        Policy.load(folder, **FP8, calibration=file, cameras=["only"]).warm_up()


def test_other_files_are_refused(saved, tmp_path):
    folder, file, _ = saved
    scales, metadata = read_tensors(file)
    for tensors, entries, message in [
        (scales, {}, "not a calibration"),
        (scales, metadata | {"version": "2"}, "format version 2"),
        ({name: 2 * scale for name, scale in scales.items()}, metadata, "damaged"),
    ]:
        save_file(tensors, tmp_path / "other", entries)
        with pytest.raises(CheckpointError, match=message):
            Policy.load(folder, **FP8, calibration=tmp_path / "other")


def test_fp8_does_nothing_without_scales(saved, tmp_path):
    policy = Policy.load(saved[0], **FP8)
    for samples, message in [([], "empty"), (libero_observation(), "one mapping"), ([5], "a sample is a int")]:
        with pytest.raises(ArgumentError, match=message):
            policy.calibrate(samples)
    for call in (
        lambda: policy.infer(libero_observation()),
        policy.warm_up,
        lambda: policy.save_calibration(tmp_path / "x"),
    ):
        with pytest.raises(ArgumentError, match="call calibrate"):
            call()


def test_blank_samples_get_a_warning():
    images, tokens, noise = random_inputs(TINY, 1, 5, CHUNK)
    with pytest.warns(PolicyWarning, match="blank"):
        Policy.from_state_dict(tiny_weights(), chunk=CHUNK, **FP8).calibrate(
            [(torch.zeros_like(images), tokens, noise)]
        )
