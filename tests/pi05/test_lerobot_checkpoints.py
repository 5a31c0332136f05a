"""What goes into the network and what comes of its output, beside lerobot's own steps."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support import checkpoints
from support.checkpoints import PROMPT, STATE, LerobotPipeline, edit_json, frame, libero_observation, state_of
from support.checkpoints import lerobot_observation as observation

from trilith import ArgumentError
from trilith.pi05 import CheckpointError, Policy

pytestmark = pytest.mark.usefixtures("network")

BEFORE, AFTER = "policy_preprocessor.json", "policy_postprocessor.json"


def frames_seen(network):
    return [next(seed for seed in range(3) if np.array_equal(image, frame(seed))) for image in network.images]


@pytest.mark.parametrize("mode", ["QUANTILES", "QUANTILE10", "MIN_MAX", "MEAN_STD", "IDENTITY"])
@pytest.mark.parametrize("relative", [{}, {"relative": True}, {"relative": True, "action_names": ["a", "l_GRIPPER"]}])
def test_tokens_and_actions_are_lerobot_s(tmp_path, network, noise, mode, relative):
    pipeline = LerobotPipeline(mode=mode, **relative)
    policy = Policy.load(pipeline.save(tmp_path), allow=["far_state"])
    edges = [
        pipeline.normalise._apply_transform(torch.full((8,), k / 128), STATE, "STATE", inverse=True)
        for k in (-128, 5, 127)
    ]
    for state in [state_of(8), 10 * state_of(8), *(edge.numpy() for edge in edges)]:
        task = " pick_up\nthe Bowl \n"
        actions = policy.infer(observation(state) | {"task": task}, noise=noise)["actions"]
        assert network.tokens == pipeline.tokens_for(state, task)
        assert actions.dtype == np.float32
        np.testing.assert_allclose(actions, pipeline.actions_for(noise), rtol=1e-6, atol=2e-6)


def test_a_column_that_never_moved_is_treated_as_lerobot_does(tmp_path, network, noise):
    pipeline = LerobotPipeline()
    for step, key in [(pipeline.normalise, STATE), (pipeline.restore, "action")]:
        step._tensor_stats[key]["q99"][0] = step._tensor_stats[key]["q01"][0]
    actions = Policy.load(pipeline.save(tmp_path)).infer(observation(), noise=noise)["actions"]
    assert network.tokens == pipeline.tokens_for(state_of(8), PROMPT)
    np.testing.assert_array_equal(actions, pipeline.actions_for(noise))


def test_the_network_s_options_follow_the_config_unless_they_are_given(tmp_path, network):
    folder = LerobotPipeline().save(tmp_path, chunk_size=7, num_inference_steps=5, dtype="bfloat16")
    common = {"dtype": "bf16", "device": torch.device("cpu"), "offloads": False, "holds_actions": False}
    Policy.load(folder, device="cpu")
    assert network.options == common | {"chunk": 7, "steps": 5, "round_frequencies": True}
    Policy.load(folder, device="cpu", chunk=3, steps=2, round_frequencies=False)
    assert network.options == common | {"chunk": 3, "steps": 2, "round_frequencies": False}


def test_cameras_come_in_the_checkpoint_s_order_for_its_own_keys_and_for_openpi_s(tmp_path, network):
    cameras = ("observation.images.wrist_image", "observation.images.image")
    policy = Policy.load(LerobotPipeline(cameras=cameras).save(tmp_path))
    for given in (observation(cameras=cameras[::-1]), libero_observation()):
        policy.infer(given)
        assert frames_seen(network) == [1, 0]


def test_camera_names_that_leave_doubt_are_not_guessed(tmp_path, network):
    folder = LerobotPipeline(cameras=("observation.images.hand", "observation.images.top")).save(tmp_path)
    with pytest.raises(ArgumentError, match=r"lacks observation\.images\.hand"):
        Policy.load(folder).infer(libero_observation())
    with pytest.raises(CheckpointError, match="Give cameras"):
        Policy.load(folder, robot="libero")
    Policy.load(folder, robot="libero", cameras=["observation/wrist_image", "observation/image"]).infer(
        libero_observation()
    )
    assert frames_seen(network) == [1, 0]


def test_renamed_cameras_and_a_base_model_s_leftovers(tmp_path, network):
    base = [
        f"observation.images.{name}"
        for name in ("base_0_rgb", "left_wrist_0_rgb", "right_wrist_0_rgb", "empty_camera_0")
    ]
    pipeline = LerobotPipeline(cameras=base[1:])
    pipeline.inputs[STATE]["shape"] = [32]
    policy = Policy.load(pipeline.save(tmp_path, renames={"top": base[3], "arm": base[1], "joints": STATE}))
    policy.infer({"top": frame(0), "arm": frame(1), "joints": state_of(8), "task": PROMPT})
    assert frames_seen(network) == [1, 0]
    with pytest.raises(ArgumentError, match=f"has {base[2]}, but .* show training with only"):
        policy.fork().infer(observation(cameras=base[1:]))
    Policy.load(tmp_path, cameras=base[1:]).infer(observation(cameras=base[1:]))
    assert frames_seen(network) == [0, 1, 2]
    with pytest.raises(ArgumentError, match="lacks arm"):
        policy.infer({"top": frame(0), "joints": state_of(8), "task": PROMPT})


def test_cameras_that_are_renamed_to_each_other(tmp_path, network):
    pipeline = LerobotPipeline(cameras=("a", "b", "c"))
    policy = Policy.load(pipeline.save(tmp_path, renames={"a": "c", "c": "b"}))
    policy.infer(observation(cameras=("a", "c")))
    assert frames_seen(network) == [1, 0]


def test_a_custom_robot_s_keys(lerobot_folder, network, noise):
    expected = Policy.load(lerobot_folder).infer(observation(), noise=noise)["actions"], network.tokens
    policy = Policy.load(lerobot_folder, cameras=["eyes/b", "a"], state_keys=["arm", "hand"])
    given = {"a": frame(0), "eyes": {"b": frame(1)}, "hand": state_of(8)[7], "arm": state_of(8)[:7], "prompt": PROMPT}
    np.testing.assert_array_equal(policy.infer(given, noise=noise)["actions"], expected[0])
    assert (frames_seen(network), network.tokens) == ([1, 0], expected[1])


def test_a_base_model_needs_statistics_and_takes_a_data_set_s(tmp_path, network, noise):
    folder = LerobotPipeline(sizes=(32, 32)).save(tmp_path)
    edit_json(folder / BEFORE, lambda steps: steps["steps"][3].pop("state_file"))
    with pytest.raises(CheckpointError, match=r"Give norm_stats: .* no statistics for observation\.state"):
        Policy.load(folder)
    stats = {STATE: checkpoints.statistics(8), "action": checkpoints.statistics(7), "timestamp": {"mean": [1]}}
    pipeline = LerobotPipeline()
    for source in (stats, checkpoints.write_json(tmp_path / "meta" / "stats.json", stats)):
        actions = Policy.load(folder, norm_stats=source).infer(observation(), noise=noise)["actions"]
        assert network.tokens == pipeline.tokens_for(state_of(8), PROMPT)
        np.testing.assert_allclose(actions, pipeline.actions_for(noise), atol=1e-6)


def test_the_relative_step_s_earlier_name(tmp_path, noise):
    folder = LerobotPipeline(relative=True).save(tmp_path)
    expected = Policy.load(folder).infer(observation(), noise=noise)["actions"]
    edit_json(folder / BEFORE, lambda steps: steps["steps"][2].update(registry_name="delta_actions_processor"))
    np.testing.assert_array_equal(Policy.load(folder).infer(observation(), noise=noise)["actions"], expected)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"type": "pi0"}, 'type is "pi0"'),
        ({"n_obs_steps": 2}, "n_obs_steps"),
        ({"min_period": 0.01}, "min_period is 0.01"),
        ({"image_resolution": [448, 448]}, "image_resolution"),
        ({"max_action_dim": 64}, "max_action_dim"),
        ({"use_visual_memory": True}, "use_visual_memory is true"),
        ({"use_proprioceptive_memory": True}, "use_proprioceptive_memory is true"),
        ({"use_force": False}, "does not know use_force"),
        ({"chunk_size": "50"}, 'chunk_size is "50"'),
        ({"chunk_size": 10**9}, "chunk_size"),
        ({"use_relative_actions": True}, "relative_actions_processor is not enabled"),
        ({"normalization_mapping": {"STATE": "MEAN_STD"}}, "STATE is MEAN_STD, but .* has QUANTILES"),
        ({"normalization_mapping": {"VISUAL": "MEAN_STD"}}, "VISUAL"),
        ({"output_features": {"action": {"shape": [6]}}}, "action has 6 columns, but its statistics have 7"),
        ({"input_features": {name: {"type": "VISUAL"} for name in "abcd"}}, "Give cameras: 1 to 3"),
        ({"input_features": []}, "input_features is .*, but a JSON object"),
    ],
)
def test_a_config_that_is_not_honoured_is_refused_by_name(tmp_path, config, message):
    with pytest.raises(CheckpointError, match=message):
        Policy.load(LerobotPipeline().save(tmp_path, **config))


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        (BEFORE, lambda steps: steps.append({"registry_name": "image_crop_resize_processor"}), "image_crop_resize"),
        (AFTER, lambda steps: steps.append({"class": "mine.Clip", "config": {}}), "mine.Clip"),
        (BEFORE, lambda steps: steps.insert(3, steps.pop(4)), "normalizer_processor is repeated or out of place"),
        (AFTER, lambda steps: steps.insert(0, steps[0]), "repeated"),
        (BEFORE, lambda steps: steps.pop(4), "lacks the step pi05_prepare_state"),
        (BEFORE, lambda steps: steps[4]["config"].update(bins=128), "does not know bins"),
        (BEFORE, lambda steps: steps[3]["config"].update(normalize_observation_keys=[]), "normalize_observation_keys"),
        (BEFORE, lambda steps: steps[3]["config"].update(features={}), "no statistics for observation.state"),
        (BEFORE, lambda steps: steps[3]["config"]["norm_map"].update(STATE="LOG"), 'STATE is "LOG"'),
        (BEFORE, lambda steps: steps[3].update(state_file="../other.safetensors"), "a file beside it"),
        (BEFORE, lambda steps: steps[5].update(artifacts={"tokenizer_name": "../words"}), "a folder beside it"),
        (BEFORE, lambda steps: steps[5]["config"].update(padding_side="left"), "padding_side"),
        (BEFORE, lambda steps: steps[6]["config"].update(float_dtype="bfloat16"), "float_dtype"),
        (AFTER, lambda steps: steps[1]["config"].update(enabled=True), "absolute_actions_processor is enabled"),
    ],
)
def test_a_step_that_is_not_honoured_is_refused_by_name(lerobot_folder, file, change, message):
    edit_json(lerobot_folder / file, lambda pipeline: change(pipeline["steps"]))
    with pytest.raises(CheckpointError, match=f"{file}.*{message}"):
        Policy.load(lerobot_folder)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cameras": ["a", "b", "c"]}, "cameras has 3 keys"),
        ({"robot": "droid"}, "'droid' has a state of 8 and actions of 8"),
        ({"convert_aloha": True}, "convert_aloha"),
        ({"openpi_config": "pi05_libero"}, "is a lerobot checkpoint"),
        ({"base_model": "lerobot/pi05_base"}, "has no adapter_config.json"),
        ({"action_size": 8}, "action_size is 8"),
        ({"relative_actions": [7]}, "column 7"),
    ],
)
def test_options_that_do_not_fit_the_checkpoint(lerobot_folder, options, message):
    with pytest.raises(ArgumentError, match=message):
        Policy.load(lerobot_folder, **options)


def test_a_camera_that_was_trained_on_is_needed_though_only_others_are_renamed(tmp_path, network):
    pipeline = LerobotPipeline(cameras=("base", "wrist", "leftover"))
    (file,) = pipeline.save(tmp_path, renames={"top": "base"}).glob("*_normalizer_processor.safetensors")
    save_file(pipeline.normalise.state_dict() | {f"{key}.mean": torch.ones(3) for key in ("top", "wrist")}, file)
    policy = Policy.load(tmp_path)
    policy.infer(observation(cameras=("top", "wrist")))
    assert frames_seen(network) == [0, 1]
    with pytest.raises(ArgumentError, match="lacks wrist"):
        policy.infer(observation(cameras=("top", "wirst")))


def test_a_config_whose_keys_were_sorted_does_not_swap_the_cameras(tmp_path, network):
    pipeline = LerobotPipeline(cameras=("top", "hand"))
    pipeline.save(tmp_path, input_features=dict(sorted(pipeline.inputs.items())))
    with pytest.raises(CheckpointError, match="Give cameras: the order of training"):
        Policy.load(tmp_path)
    Policy.load(tmp_path, cameras=["top", "hand"]).infer(observation(cameras=("top", "hand")))
    assert frames_seen(network) == [0, 1]


@pytest.mark.parametrize(
    ("mode", "size", "message"),
    [("QUANTILES", 6, "7 columns, but norm_stats has 6"), ("QUANTILES", 8, "has 8"), ("IDENTITY", 7, "IDENTITY")],
)
def test_statistics_that_cannot_be_honoured_are_refused(tmp_path, mode, size, message):
    with pytest.raises(ArgumentError, match=message):
        Policy.load(LerobotPipeline(mode=mode).save(tmp_path), norm_stats=checkpoints.openpi_statistics(8, size))


def test_both_copies_of_the_excluded_joints_must_agree(tmp_path):
    folder = LerobotPipeline(relative=True).save(tmp_path, relative_exclude_joints=["gripper"])
    Policy.load(folder)
    edit_json(folder / BEFORE, lambda steps: steps["steps"][2]["config"].update(exclude_joints=[" gripper "]))
    with pytest.raises(CheckpointError, match=r"Give relative_actions: .*relative_exclude_joints is"):
        Policy.load(folder)
    Policy.load(folder, relative_actions=range(6))


@pytest.mark.parametrize(
    ("renames", "cameras"),
    [({}, ["b", "a", "c"]), ({}, ["c", "a"]), ({}, ["mine", "a", "other"]), ({"x": "a", "y": "b"}, ["y", "x"])],
)
def test_the_checkpoint_s_own_cameras_in_another_order_are_refused(tmp_path, renames, cameras):
    folder = LerobotPipeline(cameras="abc").save(tmp_path, renames=renames)
    with pytest.raises(ArgumentError, match="was trained with the order"):
        Policy.load(folder, cameras=cameras)
    Policy.load(folder, cameras=["x", "y"] if renames else ["a", "c"])


def test_an_arm_of_droid_s_sizes_answers_droid_s_client_only_if_that_is_said(tmp_path, network):
    folder = LerobotPipeline(cameras=("top", "wrist"), sizes=(8, 8)).save(tmp_path)
    with pytest.raises(ArgumentError, match="lacks top, wrist"):
        Policy.load(folder).infer(checkpoints.droid_observation())
    Policy.load(folder, robot="droid").infer(checkpoints.droid_observation())
    assert frames_seen(network) == [0, 1]


@pytest.mark.parametrize(
    "config",
    [
        {"rtc_config": {"enabled": True, "execution_horizon": 10, "max_guidance_weight": 10.0}},
        {"rtc_config": {"enabled": True, "mode": "trained"}, "rtc_training_max_delay": 3},
        {"use_peft": True},
    ],
)
def test_real_time_chunking_that_is_only_configured_and_a_merged_adapter_change_nothing(tmp_path, noise, config):
    pipeline = LerobotPipeline()
    actions = Policy.load(pipeline.save(tmp_path, **config)).infer(observation(), noise=noise)["actions"]
    np.testing.assert_allclose(actions, pipeline.actions_for(noise), atol=1e-6)


def test_statistics_show_which_cameras_training_had_without_a_rename_map(tmp_path, network):
    pipeline = LerobotPipeline(cameras="abc")
    (file,) = pipeline.save(tmp_path).glob("*_normalizer_processor.safetensors")
    save_file(pipeline.normalise.state_dict() | {f"{key}.mean": torch.ones(3) for key in "ab"}, file)
    Policy.load(tmp_path).infer(observation(cameras="ab"))
    assert frames_seen(network) == [0, 1]
    with pytest.raises(ArgumentError, match="the observation has c, but"):
        Policy.load(tmp_path).infer(observation(cameras="abc"))


@pytest.mark.parametrize("robot", [None, "libero"])
@pytest.mark.parametrize("step", [1, -1])
def test_a_client_s_cameras_in_another_order_are_refused(tmp_path, robot, step):
    folder = LerobotPipeline(cameras=checkpoints.CAMERAS[::step]).save(tmp_path)
    cameras = ["observation/image", "observation/wrist_image"][::step]
    Policy.load(folder, robot=robot, cameras=cameras)
    with pytest.raises(ArgumentError, match="was trained with the order"):
        Policy.load(folder, robot=robot, cameras=cameras[::-1])


@pytest.mark.parametrize(("cameras", "robot"), [("abcd", None), ("ab", "libero")])
def test_cameras_are_asked_for_with_all_else(tmp_path, cameras, robot):
    folder = LerobotPipeline(cameras=cameras).save(tmp_path)
    edit_json(folder / "config.json", lambda config: config.pop("use_relative_actions"))
    edit_json(folder / BEFORE, lambda steps: steps["steps"][3].pop("state_file"))
    with pytest.raises(CheckpointError, match=r"needs cameras, norm_stats, pad_state, image_padding\."):
        Policy.load(folder, robot=robot)
