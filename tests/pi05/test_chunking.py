"""Real-time chunking. test_lerobot_policy.py compares it with lerobot's."""

import importlib
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from support import checkpoints
from support.checkpoints import CHUNK, LerobotPipeline, libero_observation, tiny_weights
from support.compiling import Recorder
from support.oracle import random_inputs

from trilith import ArgumentError
from trilith._bench.accuracy import relative_error
from trilith._jit import launcher
from trilith.pi05 import CheckpointError, Policy, SaturationError
from trilith.pi05._network.expert import ExpertStack
from trilith.pi05._network.gemma import Cache, rotation_table
from trilith.pi05._network.projection import Storage
from trilith.pi05._random import FULL, TINY, random_state_dict
from trilith.pi05._weights import read_weights

LEFT_OVER, DELAY = "prev_chunk_left_over", "inference_delay"


def policy_on(device, dtype="bf16", max_delay=3, **options):
    options |= {"dtype": dtype, "device": device, "max_delay": max_delay}
    return Policy.from_state_dict(tiny_weights(), chunk=CHUNK, steps=2, **options)


@pytest.fixture
def trained_folder(tmp_path):
    return LerobotPipeline().save(tmp_path / "trained", rtc_training_max_delay=3)


def test_the_kernels_give_each_row_its_own_time(device):
    noise, context = torch.randn(CHUNK, 32), torch.randn(1, 2, CHUNK + 12, TINY.head_size)
    weights = read_weights(random_state_dict(TINY._replace(layers=1))).expert

    def actions_on(where, dtype, has_own_time=True):
        storage = Storage(torch.device(where), dtype, has_fp8=False)
        expert = ExpertStack(weights, 1, storage, holds_actions=True)
        if not has_own_time:
            expert._held_styles = expert._styles[0]
        valid, actions = torch.tensor(CHUNK + 12, device=where), storage.exact(noise)
        caches = [Cache(keys, values, valid, CHUNK) for keys, values in storage.rounded(context)]
        table = storage.exact(rotation_table(CHUNK, TINY.head_size, False))
        expert(actions, table, caches, torch.arange(CHUNK, device=where)[:, None] < 3)
        return actions.cpu()

    ours = actions_on(device, torch.float16)
    with mock.patch.object(launcher, "current", launcher.Launcher()):
        exact, wrong = (actions_on("cpu", torch.float32, has_own_time) for has_own_time in (True, False))
    assert ours[:3].equal(noise[:3])
    assert 5 * relative_error(ours[3:], exact[3:].double()) < relative_error(wrong[3:], exact[3:].double())


def test_calls_without_a_prefix_keep_their_bits_whatever_came_before(quick_device):
    policy, inputs, held = policy_on(quick_device), random_inputs(TINY, 1, 5, CHUNK), torch.randn(3, 7)
    plain, first = policy_on(quick_device, max_delay=0).sample(*inputs), policy.sample(*inputs, held[:1])
    longer = policy.sample(*inputs, held).cpu()
    assert longer[:3, :7].equal(held)
    assert not longer[:3, 7:].any()
    assert policy.sample(*inputs).equal(plain)
    assert policy.sample(*inputs, held[:0]).equal(plain)
    assert policy.sample(*inputs, action_prefix=held[:1]).equal(first)
    assert (first[1:] != plain[1:]).any(1).all()


def test_the_delay_chooses_no_kernel_and_no_prefix_changes_none(monkeypatch):
    monkeypatch.setattr(launcher, "current", recorder := Recorder("sm_90"))
    images, *rest = random_inputs(TINY, 1, 5, CHUNK)

    def kernels_of(max_delay, *held):
        network = policy_on("cpu", max_delay=max_delay)._sampler.network
        recorder.kernels.clear()
        network.sample(images.movedim(1, -1), *rest, *held)
        return set(recorder.kernels)

    assert kernels_of(3) == kernels_of(0) != set()
    assert kernels_of(3, torch.zeros(1, 32)) == kernels_of(3, torch.zeros(3, 32))


def test_warm_up_prepares_for_a_prefix_only_if_there_may_be_one():
    for max_delay, expected in (0, {False}), (1, {False, True}):
        policy = policy_on("cpu", max_delay=max_delay)
        with mock.patch.object(policy._sampler.network, "prepare") as prepare:
            policy.warm_up()
        assert {call.kwargs["holds_actions"] for call in prepare.call_args_list} == expected


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "chunk", "most"), [("bf16", 50, 0.02), ("fp16", 10, 0.003), ("fp8", 10, 0.15)])
def test_one_graph_serves_every_delay_at_the_full_width(dtype, chunk, most):
    sizes = FULL._replace(vision_layers=1, layers=2, vocabulary=512)
    weights, options = random_state_dict(sizes), {"chunk": chunk, "steps": 3, "max_delay": 9}
    policy = Policy.from_state_dict(weights, dtype=dtype, device="cuda", on_saturation="raise", **options)
    inputs, held = random_inputs(sizes, 1, 20, chunk), torch.randn(9, 7)
    policy.calibrate([inputs, (*inputs, held)])
    policy._sampler.warm_up({1}, 32)
    with mock.patch.object(policy._sampler.network._graphs, "capture", side_effect=AssertionError):
        first, *_, again = (policy.sample(*inputs, held[:delay].cuda()) for delay in (4, 9, 0, 1, 4))
    assert first.equal(again)
    exact = Policy.from_state_dict(weights, dtype="fp32", device="cpu", **options).sample(*inputs, held[:4])
    assert relative_error(first[4:].cpu(), exact[4:].double()) < most


def test_fp8_is_calibrated_with_a_prefix_and_does_not_hide_saturation_behind_one(quick_device):
    inputs = *random_inputs(TINY, 1, 5, CHUNK), torch.randn(2, 7)
    wide = policy_on(quick_device).sample(*inputs)
    for on_saturation in "bf16", "raise":
        policy = policy_on(quick_device, "fp8", on_saturation=on_saturation)
        policy.calibrate([inputs])
        assert 0 < relative_error(policy.sample(*inputs), wide.double()) < 0.2
        network = policy._sampler.network
        network.calibration = network.calibration | {"expert.1.down": network.calibration["expert.1.down"] / 4}
        if on_saturation == "bf16":
            assert policy.sample(*inputs).equal(wide)
    with pytest.raises(SaturationError):
        policy.sample(*inputs)


def test_a_calibration_s_observations_may_have_a_prefix(trained_folder, network):
    policy = Policy.load(trained_folder, dtype="fp8", device="cpu")
    with mock.patch.object(policy._sampler.calibrator, "measure") as measure:
        policy.calibrate([libero_observation(), libero_observation() | {LEFT_OVER: np.ones((3, 7)), DELAY: 2}])
    assert [len(sample) for sample in measure.call_args.args[1]] == [3, 4]
    with pytest.raises(ArgumentError, match=r"sample 0: .* both are needed"):
        policy.calibrate([libero_observation() | {DELAY: 2}])


def test_a_reply_s_actions_return_to_the_network_as_it_gave_them(tmp_path, network, noise):
    folder = checkpoints.save_openpi(tmp_path, asset="trossen", sizes=(14, 14), padded_to=32)
    policy = Policy.load(folder, openpi_config="pi05_aloha", chunk=CHUNK, max_delay=2, allow=["far_state"])
    observation = checkpoints.aloha_observation("cam_high")
    actions = policy.infer(observation, noise=noise)["actions"]
    left_over = actions[1:].copy()
    again = policy.infer(observation | {LEFT_OVER: left_over, DELAY: np.array(2)})["actions"]
    torch.testing.assert_close(network.held, torch.nn.functional.pad(noise[1:3, :14], (0, 18)))
    np.testing.assert_array_equal(again[:2], actions[1:3])
    np.testing.assert_array_equal(left_over, actions[1:])


def test_a_prefix_in_other_units_is_refused_or_flagged(trained_folder, network):
    observation = libero_observation() | {LEFT_OVER: np.degrees([np.zeros(7), np.ones(7)]), DELAY: 2}
    with pytest.raises(ArgumentError, match=r"row 1 of prev_chunk_left_over is far outside .*'far_prefix' in allow"):
        Policy.load(trained_folder).infer(observation)
    assert Policy.load(trained_folder, allow=["far_prefix"]).infer(observation)["faults"] == ["far_prefix"]
    assert Policy.load(trained_folder).infer(observation | {DELAY: 1})["faults"] == []


@pytest.mark.parametrize("relative", [False, True])
def test_a_normalised_prefix_as_lerobot_has_it_does_not_send_an_arm_to_zero(tmp_path, network, relative):
    def degrees(most):
        return {"q01": [-most] * 5 + [0], "q99": [most] * 6}

    joints = [*"abcde", "gripper"]
    folder = LerobotPipeline(sizes=(6, 6), relative=relative, action_names=joints).save(tmp_path)
    statistics = {"state": degrees(90), "action": degrees(10 if relative else 90)}
    policy = Policy.load(folder, norm_stats=statistics, max_delay=2)

    def infer(state, first):
        return policy.infer(checkpoints.lerobot_observation(state) | {LEFT_OVER: first[None], DELAY: 1})

    pose = np.array([10.0, -70, 60, 45, -5, 8])
    infer(pose, pose + np.array([2, -3, 1, 0, 0, -8]))
    with pytest.raises(ArgumentError, match="'far_prefix' in allow"):
        infer(pose, network.held[0, :6].numpy())
    for state in np.zeros(6), *np.random.default_rng(0).uniform([-90] * 5 + [0], 10, (20, 6)):
        assert infer(state, state + 1)["faults"] == []


@pytest.mark.parametrize(("mode", "in_training"), [("QUANTILES", -1), ("MEAN_STD", 0)])
def test_a_joint_that_rested_in_training_may_tremble_between_chunks(tmp_path, network, mode, in_training):
    actions = {name: [0, *values[1:]] for name, values in checkpoints.statistics(7).items()}
    folder = LerobotPipeline(mode=mode, relative=True).save(tmp_path, rtc_training_max_delay=3)
    policy = Policy.load(folder, norm_stats={"state": checkpoints.statistics(8), "action": actions})
    state, noise = checkpoints.state_of(8), torch.rand(CHUNK, 32)
    left_over = policy.infer(checkpoints.lerobot_observation(state), noise=noise)["actions"]
    policy.infer(checkpoints.lerobot_observation(state + np.eye(8)[0] / 1000) | {LEFT_OVER: left_over, DELAY: 2})
    assert network.held[:, 0].tolist() == [in_training] * 2
    torch.testing.assert_close(network.held[:, 1:7], noise[:2, 1:7])


def test_max_delay_follows_the_checkpoint_unless_it_is_given(trained_folder, lerobot_folder, network, tmp_path):
    assert Policy.load(trained_folder).metadata["max_delay"] == 3
    assert Policy.load(trained_folder, chunk=2).max_delay == 1
    assert Policy.load(trained_folder, max_delay=0).max_delay == Policy.load(lerobot_folder).max_delay == 0
    with pytest.raises(ArgumentError, match="max_delay is 4, but it must be less than chunk"):
        Policy.load(lerobot_folder, max_delay=CHUNK)
    with pytest.raises(ArgumentError, match=r"max_delay is 1, but .*config.json has rtc_training_max_delay 0"):
        Policy.load(LerobotPipeline().save(tmp_path / "untrained", rtc_training_max_delay=0), max_delay=1)
    with pytest.raises(CheckpointError, match="rtc_training_max_delay is -1"):
        Policy.load(LerobotPipeline().save(tmp_path / "bad", rtc_training_max_delay=-1))


@pytest.mark.parametrize("keys", [{DELAY: 0}, {LEFT_OVER: [], DELAY: 0}, {LEFT_OVER: np.ones((2, 7)), DELAY: 0}])
def test_a_delay_of_0_holds_nothing(trained_folder, network, keys):
    Policy.load(trained_folder).infer(libero_observation() | keys)
    assert network.held is None


@pytest.mark.parametrize(
    ("options", "changes", "message"),
    [
        ({}, {"execution_horizon": 10}, "execution_horizon, but guided real-time chunking is not supported"),
        ({}, {"prev_action_chunk": np.ones((4, 7))}, "prev_action_chunk, but guided"),
        ({}, {"action_prefix": np.ones((2, 7)), LEFT_OVER: None, DELAY: None}, "action_prefix, which only sample"),
        ({"max_delay": 0}, {DELAY: 0}, "not trained with a prefix of actions, and guided"),
        ({"action_size": 6}, {LEFT_OVER: np.ones((3, 6))}, "needs all 7 columns"),
        ({}, {DELAY: None}, "both are needed"),
        ({}, {LEFT_OVER: None}, "both are needed"),
        ({}, {DELAY: 4}, "inference_delay is 4, but max_delay, the longest in training, is 3"),
        *(({}, {DELAY: delay}, "a whole number of actions") for delay in (-1, 0.1, True, "2", np.ones(2, int))),
        ({}, {LEFT_OVER: np.ones((1, 7))}, r"shape \(1, 7\), .* \(2 or more, 7\)"),
        ({}, {LEFT_OVER: np.ones((3, 32))}, r"shape \(3, 32\)"),
        ({}, {LEFT_OVER: np.ones(7)}, r"shape \(7,\)"),
        ({}, {LEFT_OVER: "none"}, "is a str"),
        ({}, {LEFT_OVER: np.full((3, 7), np.nan)}, "Inf or NaN"),
        ({"allow": ["far_prefix"]}, {LEFT_OVER: np.full((3, 7), 1e300)}, "Inf or NaN as normalised"),
    ],
)
@pytest.mark.filterwarnings("ignore:overflow")
def test_a_bad_request_is_named(trained_folder, network, options, changes, message):
    observation = libero_observation() | {LEFT_OVER: np.ones((3, 7)), DELAY: 2} | changes
    with pytest.raises(ArgumentError, match=message):
        Policy.load(trained_folder, **options).infer(observation)


@pytest.mark.parametrize(
    ("max_delay", "held", "message"),
    [
        (0, torch.zeros(1, 7), "max_delay is 0"),
        (2, torch.zeros(3, 7), "max_delay, which is 2"),
        (2, torch.zeros(1, 33), r"shape \(1, 33\)"),
        (2, torch.zeros(7), r"shape \(7,\)"),
        (2, torch.zeros(1, 7, dtype=torch.long), "int64"),
        (2, torch.full((1, 7), torch.inf), "Inf or NaN"),
    ],
)
def test_a_bad_prefix_for_sample_is_named(network, max_delay, held, message):
    with pytest.raises(ArgumentError, match=f"^action_prefix .*{message}"):
        policy_on("cpu", max_delay=max_delay).sample(*random_inputs(TINY, 1, 5, CHUNK), held)


def test_the_plug_in_says_that_it_needs_lerobot(monkeypatch):
    monkeypatch.delitem(sys.modules, "lerobot", raising=False)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(ImportError, match="pip install 'lerobot"):
        importlib.import_module("trilith.pi05.lerobot")
