"""What goes into the network and what comes of its output, beside openpi's formulas."""

import shutil

import numpy as np
import pytest
from support import checkpoints
from support.checkpoints import PROMPT, droid_observation, frame, libero_observation, save_openpi, state_of

from trilith import ArgumentError
from trilith.pi05 import CheckpointError, Policy, PolicyWarning

pytestmark = [pytest.mark.usefixtures("network"), pytest.mark.filterwarnings("error::trilith.pi05.PolicyWarning")]


def quantiles(size):
    low, high = (np.array(checkpoints.statistics(size)[name]) for name in ("q01", "q99"))
    return low, high - low + 1e-6


def prompt_with(state):
    low, span = quantiles(len(state))
    bins = np.floor((state - low) / span * 256).clip(-1, 255).astype(int)
    return f"Task: {PROMPT}, State: {' '.join(map(str, bins))};\nAction: "


def restored(noise, size):
    low, span = quantiles(size)
    return (noise.numpy()[:, :size] + 1) / 2 * span + low


@pytest.mark.parametrize("padded_to", [0, 32])
def test_libero_has_no_state_in_its_prompt(tmp_path, network, noise, padded_to):
    policy = Policy.load(save_openpi(tmp_path, padded_to=padded_to), state_in_prompt=False)
    result = policy.infer(libero_observation() | {"prompt": " open_the\ndrawer "}, noise=noise)
    encode = checkpoints.tokenizer().encode
    assert network.tokens == [2, *encode("open the drawer"), *encode("\n")]
    np.testing.assert_array_equal(network.images, [frame(0), frame(1)])
    np.testing.assert_allclose(result["actions"], restored(noise, 7), atol=1e-6)
    assert not network.options["round_frequencies"]


def test_droid(tmp_path, network, noise):
    folder = save_openpi(tmp_path, asset="droid", sizes=(8, 8), chunk=15, padded_to=32)
    noise = noise[:1].expand(15, 32)
    actions = Policy.load(folder, state_in_prompt=True).infer(droid_observation(), noise=noise)["actions"]
    assert network.prompt == prompt_with(state_of(8))
    np.testing.assert_allclose(actions, restored(noise, 8), atol=1e-6)

    with pytest.warns(PolicyWarning, match="relative_actions"):
        Policy.load(folder, state_in_prompt=True, chunk=16)
    policy = Policy.load(folder, state_in_prompt=True, relative_actions=range(7))
    relative = policy.infer(droid_observation(), noise=noise)["actions"]
    np.testing.assert_allclose(relative, actions + np.append(state_of(8)[:7], 0), atol=1e-6)


def aloha_observation(*cameras):
    images = {name: frame(index).transpose(2, 0, 1) for index, name in enumerate(cameras)}
    return {"images": images, "state": np.linspace(0.1, 0.75, 14), "prompt": PROMPT}


def test_aloha_s_conversions(tmp_path, network, noise):
    folder = save_openpi(tmp_path, asset="trossen", sizes=(14, 14))
    given = aloha_observation("cam_right_wrist", "cam_low", "cam_high")
    actions = Policy.load(folder, state_in_prompt=True).infer(given, noise=noise)["actions"]
    np.testing.assert_array_equal(network.images, [frame(2), frame(0)])

    signs = np.array([1, -1, -1, 1, 1, 1, 1] * 2)
    state, expected = signs * given["state"], signs * restored(noise, 14) + given["state"]
    state[[6, 13]] = -0.28197938, 0.22332758  # what openpi makes of 0.4 and 0.75
    expected[:, [6, 13]] = (restored(noise, 14)[:, [6, 13]] + 0.5476 + 0.6213) / (1.491 + 0.6213)
    assert network.prompt == prompt_with(state)
    np.testing.assert_allclose(actions, expected, atol=1e-6)

    plain = Policy.load(folder, state_in_prompt=True, convert_aloha=False, relative_actions=[])
    np.testing.assert_allclose(plain.infer(given, noise=noise)["actions"], restored(noise, 14), atol=1e-6)
    assert network.prompt == prompt_with(given["state"])
    with pytest.raises(ArgumentError, match="cam_left_wirst"):
        plain.infer(aloha_observation("cam_high", "cam_left_wirst"))
    plain.warm_up()
    assert network.prepared == {(views, tokens) for views in (1, 2, 3) for tokens in range(1, 201)}


def test_a_custom_robot(tmp_path, network, noise):
    folder = save_openpi(tmp_path, asset="me/arm", sizes=(6, 6), padded_to=32)
    with pytest.raises(CheckpointError, match="give robot, or cameras and state_keys"):
        Policy.load(folder, state_in_prompt=True)
    keys = {"state_in_prompt": True, "cameras": ["top"], "state_keys": ["q"]}
    with pytest.warns(PolicyWarning, match="relative_actions"):
        Policy.load(folder, **keys)
    policy = Policy.load(folder, **keys, relative_actions=[])
    actions = policy.infer({"top": frame(), "q": state_of(6), "prompt": PROMPT}, noise=noise)["actions"]
    assert network.prompt == prompt_with(state_of(6))
    np.testing.assert_allclose(actions, restored(noise, 6), atol=1e-6)
    for size in (5, 7, 33):
        with pytest.raises(ArgumentError, match=f"has {size} numbers, but the checkpoint's has 6"):
            policy.infer({"top": frame(), "q": state_of(size), "prompt": PROMPT})


def test_the_state_in_the_prompt_is_never_guessed(openpi_folder):
    with pytest.raises(CheckpointError, match="give state_in_prompt"):
        Policy.load(openpi_folder)


def test_the_robot_chooses_among_several_statistics_and_never_gets_another_s(tmp_path, noise):
    folder = save_openpi(tmp_path, asset="droid", sizes=(8, 8))
    with pytest.raises(CheckpointError, match=r"the only statistics are .*droid"):
        Policy.load(folder, state_in_prompt=False, robot="libero")
    save_openpi(folder)
    with pytest.raises(CheckpointError, match="assets/droid, assets/physical-intelligence/libero"):
        Policy.load(folder, state_in_prompt=False)
    actions = Policy.load(folder, state_in_prompt=False, robot="libero").infer(libero_observation(), noise=noise)
    np.testing.assert_allclose(actions["actions"], restored(noise, 7), atol=1e-6)


def test_statistics_that_the_converter_left_behind(openpi_folder, tmp_path, noise):
    assets = shutil.move(openpi_folder / "assets", tmp_path / "assets")
    with pytest.raises(CheckpointError, match=r"no norm_stats\.json under"):
        Policy.load(openpi_folder, state_in_prompt=False)
    policy = Policy.load(openpi_folder, state_in_prompt=False, norm_stats=assets / "physical-intelligence/libero")
    np.testing.assert_allclose(
        policy.infer(libero_observation(), noise=noise)["actions"], restored(noise, 7), atol=1e-6
    )


def test_the_pytorch_trainer_s_folder_has_no_config(openpi_folder, network):
    (openpi_folder / "config.json").unlink()
    with pytest.raises(CheckpointError, match=r"no file .*config\.json.* chunk"):
        Policy.load(openpi_folder, state_in_prompt=False)
    assert Policy.load(openpi_folder, state_in_prompt=False, chunk=10).chunk == 10
    assert network.options["round_frequencies"]


@pytest.mark.parametrize(
    "entry", [{"action_dim": 14}, {"paligemma_variant": "gemma_2b_lora"}, {"action_horizon": 0}, {"max_token_len": 9}]
)
def test_a_config_that_is_not_honoured_is_refused_by_name(openpi_folder, entry):
    checkpoints.edit_json(openpi_folder / "config.json", lambda config: config.update(entry))
    with pytest.raises(CheckpointError, match=next(iter(entry))):
        Policy.load(openpi_folder, state_in_prompt=False)


@pytest.mark.parametrize(
    ("q01", "message"),
    [
        (None, "there is no q01"),
        ([0.0] * 6, "q01 has 6 numbers, but q99 has 7"),
        ([float("nan")] * 7, "q01 is not a list of finite numbers"),
        ([[0.0] * 7], "q01 is not a list"),
        ("none", "q01 is not a list"),
        ([-9, -9, 9, -9, -9, -9, -9], "q99 - q01 is negative in column 2"),
    ],
)
def test_bad_statistics(openpi_folder, q01, message):
    stats = checkpoints.openpi_statistics(8, 7)
    stats["norm_stats"]["actions"]["q01"] = q01
    with pytest.raises(CheckpointError, match=f"actions: {message}"):
        Policy.load(openpi_folder, state_in_prompt=False, norm_stats=stats)


def test_a_droid_fine_tune_is_asked_about_relative_actions_whatever_chunk_is_chosen(tmp_path):
    with pytest.warns(PolicyWarning, match="relative_actions"):
        Policy.load(save_openpi(tmp_path, asset="droid", sizes=(8, 8), chunk=16), state_in_prompt=True, chunk=15)
