import re
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import checkpoints, oracle
from support.checkpoints import CAMERAS, CHUNK, PROMPT, STATE
from support.lerobot_parts import import_model

from trilith.pi05 import Policy
from trilith.pi05._network import Network
from trilith.pi05._random import FULL, TINY, random_state_dict

QUICK = "--steps 1 --device cpu"
LIBERO = f"--openpi-config pi05_libero --chunk {CHUNK}"


def error_in(run):
    return float(re.search(r"(?:largest error|the worst) is ([^,]+),", run.output)[1])


@pytest.fixture(scope="module")
def lerobot(tmp_path_factory):
    """A checkpoint, and lerobot's own model and steps behind the calls of its loaders, which need Python 3.12."""
    model, pipeline = oracle.build(TINY, CHUNK), checkpoints.LerobotPipeline(relative=True)
    model.config.num_inference_steps = 1
    config = SimpleNamespace(image_features=CAMERAS, image_resolution=(224, 224), num_inference_steps=10)

    def before(frame):
        tokens = pipeline.tokens_for(frame[STATE].numpy(), frame["task"])
        padded = torch.tensor([tokens + [0] * (64 - len(tokens))])
        language = {"observation.language.tokens": padded, "observation.language.attention_mask": padded != 0}
        return {camera: frame[camera][None] for camera in CAMERAS if camera in frame} | language

    def predict(batch, noise):
        policy = SimpleNamespace(config=config, parameters=model.parameters)
        views = import_model().PI05Policy._preprocess_images(policy, batch)
        return model.sample_actions(*views, *list(batch.values())[-2:], noise=noise)

    def after(actions):
        return pipeline.actions_for(actions[0])[None]

    folder = pipeline.save(tmp_path_factory.mktemp("lerobot"), model.state_dict())
    return SimpleNamespace(folder=folder, config=config, before=before, predict=predict, after=after)


@pytest.fixture
def loaders(lerobot, monkeypatch):
    policy = SimpleNamespace(predict_action_chunk=lerobot.predict, float=lambda: policy)
    loaders = SimpleNamespace(
        PreTrainedConfig=SimpleNamespace(from_pretrained=lambda _: lerobot.config),
        make_pre_post_processors=lambda *_, **__: (lerobot.before, lerobot.after),
        PI05Policy=SimpleNamespace(
            from_pretrained=lambda *_, **__: print("A banner") or policy,
            _preprocess_images=import_model().PI05Policy._preprocess_images,
        ),
    )
    for module in ("configs.policies", "policies.factory", "policies.pi05.modeling_pi05"):
        monkeypatch.setitem(sys.modules, f"lerobot.{module}", loaders)
    return loaders


@pytest.fixture(scope="module")
def recording(lerobot):
    noise = torch.randn(1, CHUNK, 32, generator=torch.Generator().manual_seed(1))
    seen = {camera: checkpoints.frame(index, 256, 256) for index, camera in enumerate(CAMERAS)}
    frame = {camera: torch.from_numpy(image).permute(2, 0, 1) / 255 for camera, image in seen.items()}
    state = checkpoints.state_of(8).astype(np.float32)
    actions = lerobot.after(
        lerobot.predict(lerobot.before(frame | {STATE: torch.tensor(state), "task": PROMPT}), noise)
    )
    return seen | {STATE: state, "task": PROMPT, "noise": noise.numpy(), "actions": actions.numpy()}


@pytest.fixture
def verify(command, lerobot, recording):
    """On one observation, with changes. None leaves an entry out."""

    def run(options="", **changes):
        np.savez("seen.npz", **{key: value for key, value in (recording | changes).items() if value is not None})
        return command(f"verify {lerobot.folder} seen.npz {QUICK} {options}".strip())

    return run


@pytest.mark.usefixtures("loaders")
def test_a_lerobot_checkpoint_needs_nothing_else(command, lerobot):
    run = command(f"verify {lerobot.folder} {QUICK} --dtype fp32")
    lines = run.output.splitlines()
    assert (run.status, run.remarks) == (0, [])
    assert lines[:3] == ["Trilith: fp32 on cpu", "reference: lerobot 0.6.1 in FP32 on cpu", "observations: 4, made up"]
    assert re.fullmatch(r"Passed: the largest error is \S+, and the limit is 0.001.", lines[-1])
    assert error_in(run) < 1e-5


@pytest.mark.usefixtures("loaders")
def test_other_tokens_fail_whatever_the_tolerance(verify):
    run = verify("--reference lerobot --no-state-in-prompt --tolerance 100")
    assert run.status == 3
    assert "FAILED: token 1 of observation 0 is" in run.output


@pytest.mark.usefixtures("loaders")
def test_lerobot_sees_a_camera_that_an_option_hides_from_trilith(verify):
    options = f"--reference lerobot --dtype fp32 --cameras {CAMERAS[0]}"
    assert verify(options).status == 3
    assert verify(options, **{CAMERAS[1]: None}).status == 0


def test_where_lerobot_cannot_serve_plain_pytorch_stands_in_and_says_so(verify, loaders, monkeypatch):
    def assert_is_replaced(reason, options="--dtype fp32"):
        run, named = verify(options, actions=None), verify(f"{options} --reference lerobot")
        assert (run.status, named.status, named.output) == (0, 1, "")
        assert reason in named.remarks[0]
        assert run.remarks == [f"{named.remarks[0]}; plain PyTorch stands in"]
        assert "not compared: the reading of the files" in run.output
        assert error_in(run) < 1e-5

    assert_is_replaced("pads as lerobot 0.4 did", "--dtype fp32 --pad-state --round-frequencies")
    loaders.PI05Policy.from_pretrained = lambda *_, **__: print("Could not load state dict: a key") or torch.ones(1)
    assert_is_replaced("cannot load this checkpoint: Could not load state dict: a key")
    monkeypatch.setitem(sys.modules, "lerobot.policies.factory", None)
    assert_is_replaced("cannot be imported")


def test_recorded_actions_show_a_wrong_option(verify):
    right, wrong = verify(), verify("--relative-actions 0-5")
    assert (right.status, wrong.status) == (0, 3)
    assert "reference: the recorded actions" in right.output
    assert re.search(r"FAILED: 1 of 1 observations .* above 0.02, .* in column 6 of observation 0", wrong.output)
    assert verify("--tolerance 1e-5").status == 3


def test_actions_without_their_noise_are_not_passed_over_in_silence(verify, loaders):
    (remark,) = verify(noise=None).remarks
    assert "the recorded actions are not compared" in remark


def test_a_prefix_is_compared_only_with_a_recording(verify, recording):
    prefix = {"prev_chunk_left_over": recording["actions"][0, 1:], "inference_delay": 2}
    assert verify("--max-delay 2", **prefix).status == 3
    run = verify("--max-delay 2 --reference plain", **prefix)
    assert (run.status, run.output) == (1, "")
    assert "only recorded actions can check a prefix" in run.remarks[0]


def test_held_actions_do_not_dilute_the_error(verify, lerobot, recording):
    prefix = {"prev_chunk_left_over": recording["actions"][0, 1:], "inference_delay": CHUNK - 1}
    policy = Policy.load(lerobot.folder, dtype="fp32", device="cpu", steps=1, max_delay=CHUNK - 1)
    statistics, actions = checkpoints.statistics(7), policy.infer(recording | prefix)["actions"]
    options = f"--max-delay {CHUNK - 1} --dtype fp32"
    right = verify(options, actions=actions, **prefix)
    assert (right.status, "not compared" in right.output) == (0, False)
    actions[-1, 2] += 0.03 * (statistics["q99"][2] - statistics["q01"][2]) / 2
    wrong = verify(options, actions=actions, **prefix)
    assert (wrong.status, error_in(wrong)) == (3, 0.03)
    assert "not compared: real-time chunking" in verify(options).output


def test_a_wrong_option_does_not_hide_under_fp8_s_limit(verify, lerobot, recording):
    def status(has_state):
        policy = Policy.load(lerobot.folder, dtype="fp8", device="cpu", steps=1, state_in_prompt=has_state)
        policy.calibrate([recording])
        policy.save_calibration("scales")
        run = verify(f"--dtype fp8 --calibration scales --{'' if has_state else 'no-'}state-in-prompt")
        return run.status, "FAILED: in BF16, 1 of 1 observations have an error above 0.02" in run.output

    assert [status(True), status(False)] == [(0, False), (3, True)]


def test_the_error_is_a_column_s_root_mean_square_in_the_network_s_units(verify, recording):
    statistics, actions = checkpoints.statistics(7), recording["actions"].copy()
    actions[0, 0, 2] += 0.3 * np.sqrt(CHUNK) * (statistics["q99"][2] - statistics["q01"][2]) / 2
    assert error_in(verify("--dtype fp32", actions=actions)) == 0.3


def test_a_faulty_network_fails(verify, monkeypatch):
    sample = Network.sample
    monkeypatch.setattr(Network, "sample", lambda *arguments: sample(*arguments) * 1.1)
    assert verify("--reference plain").status == 3


@pytest.mark.parametrize(
    ("config", "asset", "size"), [("pi05_aloha", "trossen", 14), ("pi05_droid_jointpos_polaris", "droid", 8)]
)
def test_made_up_observations_fit_a_robot_with_a_joint_that_rested(command, tmp_path, config, asset, size):
    def rest(content):
        content["norm_stats"]["actions"]["q99"][1] = content["norm_stats"]["actions"]["q01"][1]

    folder = checkpoints.save_openpi(tmp_path, asset=asset, sizes=(size, size))
    checkpoints.edit_json(folder / "assets" / asset / "norm_stats.json", rest)
    run = command(f"verify {folder} --openpi-config {config} --chunk {CHUNK} {QUICK} --dtype fp32")
    assert (run.status, run.remarks) == (0, [])


@pytest.mark.parametrize(
    ("options", "changes", "message"),
    [
        ("--reference openpi", {}, "one of recorded, lerobot, plain"),
        ("--reference-device gpu", {}, "--reference-device is 'gpu'"),
        ("--tolerance nan", {}, "a finite number above 0"),
        ("--lora-scales one", {}, "--lora-scales is 'one'"),
        ("--dtype fp8", {}, "needs --calibration"),
        ("--reference recorded", {"noise": None}, "observation 0: it lacks noise"),
        ("", {"actions": None, "action": np.zeros((CHUNK, 7))}, "observation 0: it lacks actions"),
        ("", {"noise": np.zeros((CHUNK, 7))}, "observation 0: noise is"),
        ("", {"actions": np.zeros((1, 7))}, "have shape (1, 7), but Trilith's have (4, 7)"),
        ("", {"actions": np.full((CHUNK, 7), np.nan)}, "Inf or NaN"),
        ("", {STATE: np.full(8, 90.0)}, "observation 0: the state is far outside"),
    ],
)
def test_no_comparison_is_no_verdict(verify, options, changes, message):
    run = verify(options, **changes)
    assert (run.status, run.output, len(run.remarks)) == (1, "", 1)
    assert message in run.remarks[0]


@pytest.mark.parametrize(
    ("sizes", "where", "steps", "dtypes"),
    [
        pytest.param(TINY, "cpu", 1, ["fp8"], id="tiny"),
        pytest.param(FULL, "cuda", 10, ["bf16", "fp16", "fp8"], id="full", marks=pytest.mark.gpu),
    ],
)
def test_rounding_passes_with_room_to_spare(command, tmp_path, require_memory, sizes, where, steps, dtypes):
    if sizes is FULL:
        require_memory(30)
    weights = random_state_dict(sizes._replace(vocabulary=TINY.vocabulary), device=where, dtype=torch.bfloat16)
    folder, seen = checkpoints.save_openpi(tmp_path / "openpi", weights), checkpoints.libero_observation()
    policy = Policy.load(folder, openpi_config="pi05_libero", chunk=CHUNK, steps=steps, device=where, dtype="fp8")
    policy.calibrate([checkpoints.libero_observation(1)])
    policy.save_calibration("scales")
    np.savez("seen.npz", **seen)
    line = f"verify {folder} seen.npz {LIBERO} --steps {steps} --device {where} --reference-device {where}"
    runs = [command(f"{line} --dtype {dtype}{' --calibration scales' * (dtype == 'fp8')}") for dtype in dtypes]
    (folder / "model.safetensors").unlink()
    print(*(run.output for run in runs))
    for run in runs:
        assert run.status == 0, run
        assert error_in(run) < 0.8 * float(run.output.split()[-1].rstrip("."))
