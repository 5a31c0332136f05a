"""Real-time chunking and the plug-in, against lerobot's whole policy on a checkpoint that it has saved itself."""

import copy
import importlib
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import checkpoints, lerobot_whole, oracle
from support.checkpoints import CAMERAS, PROMPT, STATE
from support.lerobot_whole import CHUNK, MAX_DELAY, chunk_after, trained_form

from trilith import ArgumentError, _cli
from trilith._bench.accuracy import relative_error
from trilith.pi05 import CheckpointError, Policy
from trilith.pi05._random import TINY

FLAG = "--discover_packages_path=trilith.pi05.lerobot"
PLACES = [
    pytest.param("cpu", "fp32", 1e-5, id="fp32"),
    pytest.param("cpu", "bf16", 1e-2, id="bf16"),
    pytest.param("cuda", "bf16", 1e-2, id="bf16-gpu", marks=pytest.mark.gpu),
    pytest.param("cuda", "fp16", 2e-3, id="fp16-gpu", marks=pytest.mark.gpu),
]


@pytest.fixture(scope="module")
def lerobot():
    with lerobot_whole.imported() as names:
        yield names


@pytest.fixture(scope="module")
def saved(lerobot, tmp_path_factory):
    return lerobot_whole.save_policy(lerobot, tmp_path_factory.mktemp("saved"))


@pytest.fixture
def plugin(saved):
    return importlib.import_module("trilith.pi05.lerobot")


@pytest.fixture
def load(lerobot, saved, monkeypatch):
    """Takes a command line to a policy by the calls that lerobot-eval makes."""

    @dataclass
    class Script:
        policy: lerobot.PreTrainedConfig | None = None

        @classmethod
        def __get_path_fields__(cls):
            return ["policy"]

    @lerobot.wrap()
    def main(_: Script):
        path = lerobot.get_path_arg("policy")
        config = lerobot.PreTrainedConfig.from_pretrained(path, cli_overrides=lerobot.get_cli_overrides("policy"))
        config.pretrained_path = Path(path)
        if not lerobot.has_trained_form:
            config.rtc_training_max_delay = MAX_DELAY
        features = saved.policy.config.input_features | saved.policy.config.output_features
        with mock.patch("lerobot.policies.factory.env_to_policy_features", return_value=features):
            return lerobot.make_policy(config, env_cfg="a simulator")

    def run(*settings, path=saved.folder, device="cpu", dtype="fp32"):
        settings = [f"path={path}", f"device={device}", f"trilith.dtype={dtype}", *settings]
        monkeypatch.setattr(sys, "argv", ["script", FLAG, *(f"--policy.{each}" for each in settings)])
        return main()

    return run


def observations(*seeds):
    def frames(*shape):
        return torch.stack([torch.from_numpy(checkpoints.frame(seed, *shape)).movedim(2, 0) / 255 for seed in seeds])

    states = torch.tensor(np.stack([checkpoints.state_of(8, seed) for seed in seeds])).float()
    tasks = [PROMPT if seed % 2 else "_stop, State: 1;\nAction: _" for seed in seeds]
    return {CAMERAS[0]: frames(256, 256), CAMERAS[1]: frames(120, 160), STATE: states, "task": tasks}


def error_of(ours, theirs):
    error = relative_error(torch.as_tensor(ours).cpu(), theirs.double())
    print(f"{error:.1e}")
    return error


@pytest.mark.parametrize(("where", "dtype", "most"), PLACES)
def test_infer_continues_a_chunk_as_lerobot_does_from_a_new_state(lerobot, saved, where, dtype, most):
    delay = {} if lerobot.has_trained_form else {"max_delay": MAX_DELAY}
    policy, noise = Policy.load(saved.folder, device=where, dtype=dtype, **delay), torch.randn(1, CHUNK, 32)
    assert policy.max_delay == MAX_DELAY
    left_over = policy.infer(observations(0))["actions"][2:]
    batch = saved.before(observations(1))
    steps = {type(step).__name__: step for step in saved.before.steps}
    relative, normaliser = steps["RelativeActionsProcessorStep"], steps["NormalizerProcessorStep"]
    anchored = lerobot.reanchor_relative_rtc_prefix(
        torch.from_numpy(left_over), observations(1)[STATE], relative, normaliser, "cpu"
    )
    for delay in range(MAX_DELAY + 1):
        given = observations(1) | {"prev_chunk_left_over": left_over, "inference_delay": delay}
        actions = policy.infer(given, noise=noise)["actions"]
        theirs = saved.after(chunk_after(lerobot, saved.policy, batch, noise, anchored, delay))[0]
        np.testing.assert_array_equal(actions[:delay], left_over[:delay])
        assert error_of(actions[delay:], theirs[delay:]) < most


@pytest.mark.parametrize(("where", "dtype", "most"), PLACES)
def test_the_plug_in_gives_lerobot_s_chunks(lerobot, saved, load, plugin, where, dtype, most):
    policy = load("trilith.warm_up=false", device=where, dtype=dtype)
    assert type(policy) is plugin.TrilithPI05Policy
    assert policy.config.type == "pi05"
    with mock.patch("transformers.AutoTokenizer.from_pretrained", return_value=saved.tokenizer):
        overrides = {"device_processor": {"device": where}}
        before, _ = lerobot.make_pre_post_processors(policy.config, saved.folder, preprocessor_overrides=overrides)
    ours, theirs = before(observations(0, 1)), saved.before(observations(0, 1))
    noise, left_over = torch.randn(2, CHUNK, 32), torch.randn(2, 4, 7)
    with torch.inference_mode(), torch.autocast(where):
        plain = policy.predict_action_chunk(ours, noise=noise, prev_chunk_left_over=left_over, inference_delay=2)
    assert (plain.shape, plain.dtype, plain.device.type) == ((2, CHUNK, 7), torch.float32, where)
    assert error_of(plain, saved.policy.predict_action_chunk(theirs, noise=noise)) < most

    policy.config.rtc_config = trained_form(lerobot)
    policy.init_rtc_processor()
    assert policy.predict_action_chunk(ours, noise=noise, prev_chunk_left_over=None, inference_delay=2).equal(plain)
    for earlier, delay in (left_over, 1), (left_over[0], 3):
        actions = policy.predict_action_chunk(
            ours, noise=noise, prev_chunk_left_over=earlier.to(where), inference_delay=delay
        )
        expected = chunk_after(lerobot, saved.policy, theirs, noise, earlier, delay)
        assert actions[:, :delay].cpu().equal(expected[:, :delay])
        assert error_of(actions[:, delay:], expected[:, delay:]) < most


def test_a_seed_gives_lerobot_s_actions_step_by_step(saved, load):
    def episode(policy):
        torch.manual_seed(0)
        policy.reset()
        return torch.stack([saved.after(policy.select_action(saved.before(observations(tick)))) for tick in range(3)])

    policy = load()
    first = episode(policy)
    assert error_of(first, episode(saved.policy)) < 1e-5
    assert episode(policy).equal(first)


def test_the_command_line_s_settings_reach_the_network(load, network):
    policy = load("num_inference_steps=5", "chunk_size=5", "trilith.round_frequencies=true", dtype="fp16")
    assert {"chunk": 5, "steps": 5, "round_frequencies": True, "dtype": "fp16"}.items() <= network.options.items()
    assert (2, 200) in network.prepared
    assert policy.to("cpu") is policy
    with pytest.raises(CheckpointError, match=r"min_period is 0\.1"):
        load("min_period=0.1")
    with pytest.raises(ArgumentError, match="dtype is 'int8'"):
        load(dtype="int8")


def test_options_may_be_in_the_checkpoint_and_a_name_may_lead_to_any_revision(saved, load, plugin, hub, network):
    shutil.copytree(saved.folder, hub("me/arm"), dirs_exist_ok=True)
    shutil.copytree(saved.folder, older := hub("me/arm", "old"), dirs_exist_ok=True)
    checkpoints.edit_json(older / "config.json", lambda config: config.update(trilith={"dtype": "fp16"}))
    load(path="me/arm")
    assert network.options["dtype"] == "fp32"
    plugin.TrilithPI05Policy.from_pretrained("me/arm", revision="old")
    assert network.options["dtype"] == "fp16"


def test_a_checkpoint_of_lerobot_0_4_gets_the_padding_of_its_training(saved, load, network, tmp_path):
    folder = shutil.copytree(saved.folder, tmp_path / "old")
    checkpoints.edit_json(folder / "config.json", lambda c: [c.pop("use_peft"), c.pop("use_relative_actions")])
    for pipeline in folder.glob("policy_*.json"):
        pipeline.write_text(pipeline.read_text().replace('"enabled": true', '"enabled": false'))
    load(path=folder).predict_action_chunk(saved.before(observations(1)))
    assert network.prompt.endswith(" 128" * 24 + ";\nAction: ")
    assert network.images[1, 0].unique().item() == -3


def test_an_adapter_is_merged_by_trilith(saved, load, network, tmp_path):
    folder = shutil.copytree(saved.folder, tmp_path / "adapter", ignore=shutil.ignore_patterns("model.safetensors"))
    checkpoints.edit_json(folder / "config.json", lambda config: config.update(use_peft=True))
    adapter = {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "base_model_name_or_path": str(saved.folder)}
    checkpoints.write_json(folder / "adapter_config.json", adapter)
    factors = {
        f"base_model.model.model.action_in_proj.lora_{name}.weight": torch.ones(shape)
        for name, shape in (("A", (1, 32)), ("B", (32, 1)))
    }
    save_file(factors, folder / "adapter_model.safetensors")
    load(path=folder)
    base = load_file(saved.folder / "model.safetensors")["model.action_in_proj.weight"]
    torch.testing.assert_close(network.weights.expert.action_in.weight, base + 1)


def test_cameras_are_taken_as_lerobot_has_renamed_them(saved, load, network, tmp_path):
    folder, empty = shutil.copytree(saved.folder, tmp_path / "swapped"), "observation.images.empty_camera_0"
    swap = {"rename_map": dict(zip(CAMERAS, CAMERAS[::-1], strict=True))}
    checkpoints.edit_json(folder / "policy_preprocessor.json", lambda file: file["steps"][0].update(config=swap))
    checkpoints.edit_json(folder / "config.json", lambda config: config.update(empty_cameras=1))
    batch = saved.before(observations(1)) | {
        key: torch.full((1, 3, 224, 224), float(i)) for i, key in enumerate(CAMERAS)
    }
    (policy := load(path=folder)).predict_action_chunk(batch)
    assert network.images[:, 0, 0, 0].tolist() == [-1, 1]
    with pytest.raises(ArgumentError, match=f"the observation has {empty}"):
        policy.predict_action_chunk(batch | {empty: batch[CAMERAS[0]]})
    load(f'trilith.cameras=["{CAMERAS[1]}"]', path=folder).predict_action_chunk(batch)
    assert network.images[:, 0, 0, 0].tolist() == [1]


def test_a_fault_is_an_error_or_is_logged_once(saved, load, network, caplog):
    batch = saved.before(observations(1) | {STATE: torch.full((1, 8), 90.0)})
    with pytest.raises(ArgumentError, match="'far_state' in allow"):
        load().predict_action_chunk(batch)
    policy = load('trilith.allow=["far_state"]')
    for _ in range(2):
        policy.predict_action_chunk(batch)
    assert caplog.text.count("'far_state'") == 1


def test_a_prefix_in_the_robot_s_units_is_a_fault(lerobot, saved, load, network, caplog):
    batch, prefix = saved.before(observations(1)), {"prev_chunk_left_over": torch.full((4, 7), 90.0)}
    strict, lenient = load(), load('trilith.allow=["far_prefix"]')
    strict.config.rtc_config = lenient.config.rtc_config = trained_form(lerobot)
    with pytest.raises(ArgumentError, match="'far_prefix' in allow"):
        strict.predict_action_chunk(batch, inference_delay=2, **prefix)
    lenient.predict_action_chunk(batch, inference_delay=2, **prefix)
    assert caplog.text.count("'far_prefix'") == 1


@pytest.mark.parametrize(("mode", "in_training"), [("QUANTILES", -1), ("MEAN_STD", 0)])
def test_a_joint_that_rested_may_tremble_but_not_move(lerobot, saved, load, network, tmp_path, mode, in_training):
    """lerobot's normaliser divides its change by 1e-8."""
    folder = shutil.copytree(saved.folder, tmp_path / "rested")
    for file in folder.glob("policy_*.safetensors"):
        save_file({name: each * (torch.arange(len(each)) > 0) for name, each in load_file(file).items()}, file)
    for file in folder / "config.json", *folder.glob("policy_*.json"):
        file.write_text(file.read_text().replace("QUANTILES", mode))
    policy, batch, left_over = load(path=folder), saved.before(observations(1)), torch.rand(4, 7)
    policy.config.rtc_config = trained_form(lerobot)
    batch[STATE][:, 0] = left_over[:, 0] = 1e-3 / 1e-8
    actions = policy.predict_action_chunk(batch, prev_chunk_left_over=left_over, inference_delay=2)
    assert network.held[:, 0].tolist() == [in_training] * 2
    torch.testing.assert_close(network.held[:, 1:7], left_over[:2, 1:])
    assert actions[0, :2].equal(left_over[:2])
    batch[STATE][:, 0] = 90 / 1e-8
    with pytest.raises(ArgumentError, match=r"the state is far outside the training range in columns \[0\]"):
        policy.predict_action_chunk(batch)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("num_inference_steps", lambda config: setattr(config, "num_inference_steps", 1)),
        ("chunk_size", lambda config: setattr(config, "chunk_size", 4)),
        ("image_features", lambda config: config.input_features.pop(CAMERAS[0])),
        ("trilith", lambda config: setattr(config.trilith, "pad_state", True)),
    ],
)
def test_a_setting_that_is_changed_after_loading_is_not_ignored(saved, load, network, name, change):
    change((policy := load()).config)
    with pytest.raises(ArgumentError, match=f"config's {name} has changed since"):
        policy.select_action(saved.before(observations(1)))


def test_the_plug_in_s_options_in_a_checkpoint_are_not_ignored_without_it(saved, load, network, tmp_path):
    folder = shutil.copytree(saved.folder, tmp_path / "edited")
    options = {"pad_state": True, "image_padding": -3.0, "cameras": None, "dtype": "fp16"}
    checkpoints.edit_json(folder / "config.json", lambda config: config.update(trilith=options))
    with pytest.raises(CheckpointError, match=r"needs pad_state, image_padding\. .* gives the plug-in True"):
        Policy.load(folder)
    load(path=folder).predict_action_chunk(saved.before(observations(1)))
    prompt = network.prompt
    Policy.load(folder, pad_state=True, image_padding=-3).infer(observations(1))
    assert network.prompt == prompt


def test_verify_runs_lerobot_s_own_loaders(lerobot, saved, monkeypatch, capsys):
    monkeypatch.setitem(lerobot.PreTrainedConfig.get_known_choices(), "pi05", lerobot.PI05Config)
    monkeypatch.setattr("transformers.AutoTokenizer.from_pretrained", lambda *_, **__: saved.tokenizer)
    for name, smaller in oracle.smaller(lerobot.modeling_pi05, TINY).items():
        monkeypatch.setattr(lerobot.modeling_pi05, name, smaller)
    line = f"trilith verify {saved.folder} --reference lerobot --device cpu --dtype fp32 --steps 1 --tolerance 1e-5"
    monkeypatch.setattr(sys, "argv", line.split())
    with pytest.raises(SystemExit) as ending:
        _cli.main()
    assert ending.value.code == 0, capsys.readouterr()


def test_the_zeros_with_which_lerobot_s_server_warms_up_are_no_fault(saved, load, network):
    policy, far = load(), {STATE: torch.full((1, 8), 90.0), "task": ["warmup"]}
    black = {key: torch.zeros_like(observations(1)[key]) for key in CAMERAS}
    assert policy.predict_action_chunk(saved.before(black | far)).shape == (1, CHUNK, 7)
    for real in observations(1) | far, black | far | {"task": [PROMPT]}:
        with pytest.raises(ArgumentError, match="far outside"):
            policy.predict_action_chunk(saved.before(real))


def test_a_deep_copy_as_lerobot_s_real_time_loop_makes_shares_the_network(saved, load):
    policy, batch, noise = load(), saved.before(observations(1)), torch.randn(1, CHUNK, 32)
    twin = copy.deepcopy(policy)
    assert twin._rows.policy is policy._rows.policy
    assert twin.predict_action_chunk(batch, noise=noise).equal(policy.predict_action_chunk(batch, noise=noise))


def test_the_guided_form_is_refused_by_name(lerobot, saved, load, network):
    policy, batch = load(), saved.before(observations(1))
    policy.config.rtc_config = lerobot.RTCConfig()
    policy.predict_action_chunk(batch)
    with pytest.raises(ArgumentError, match="guided real-time chunking is not supported"):
        policy.init_rtc_processor()
    with pytest.raises(ArgumentError, match="guided real-time chunking is not supported"):
        policy.predict_action_chunk(batch, prev_chunk_left_over=torch.zeros(4, 7), inference_delay=0)
    if lerobot.has_trained_form:
        assert policy.chunk_inference_spec().modes == ("chunk", "rtc_trained")


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"task": [PROMPT]}, {}, "run the checkpoint's preprocessor"),
        ({"task": None}, {}, "run the checkpoint's preprocessor"),
        ({CAMERAS[1]: None}, {}, f"lacks {CAMERAS[1]}"),
        ({CAMERAS[1]: torch.zeros(3, 120, 160)}, {}, "a batch of 1"),
        ({STATE: torch.zeros(1, 7)}, {}, "has 7 numbers"),
        ({}, {"noise": torch.zeros(1, CHUNK, 7)}, "noise is"),
        ({}, {"prev_chunk_left_over": torch.zeros(2, 4, 7), "inference_delay": 1}, "a batch of 1"),
        ({}, {"prev_chunk_left_over": torch.zeros(7), "inference_delay": 1}, r"has shape \(7,\)"),
        ({}, {"prev_chunk_left_over": torch.zeros(5, 7), "inference_delay": 4}, "the longest in training, is 3"),
    ],
)
def test_a_bad_batch_is_named(lerobot, saved, load, network, changes, options, message):
    policy = load("trilith.warm_up=false")
    policy.config.rtc_config = trained_form(lerobot)
    with pytest.raises(ArgumentError, match=message):
        policy.predict_action_chunk(saved.before(observations(1)) | changes, **options)


def test_all_but_inference_is_refused(saved, load, plugin, network, tmp_path):
    policy = load()
    for call in lambda: policy({}), policy.get_optim_params, lambda: policy.save_pretrained(tmp_path):
        with pytest.raises(ArgumentError, match="cannot be trained or saved"):
            call()
    with pytest.raises(ArgumentError, match="weights cannot be replaced"):
        policy.load_state_dict(saved.policy.state_dict(), strict=False)
    for target in "meta", torch.float16:
        with pytest.raises(ArgumentError, match="cannot be moved or cast"):
            policy.to(target)
    with pytest.raises(ArgumentError, match=r"give --policy\.path"):
        plugin.TrilithPI05Policy(policy.config)
    with pytest.raises(TypeError, match="config is a PI05Config"):
        plugin.TrilithPI05Policy.from_pretrained(saved.folder, config=saved.policy.config)
