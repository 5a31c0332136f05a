import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support.checkpoints import CHUNK, PROMPT, frame, libero_observation, tiny_weights
from support.oracle import random_inputs
from support.processes import output_of, start_python

from trilith import ArgumentError
from trilith.pi05 import NonFiniteActionsError, Policy
from trilith.pi05._random import TINY


def test_trilith_imports_the_policy_on_first_use_and_its_extras_later_still():
    extras = "{'aiohttp', 'msgpack', 'safetensors', 'sentencepiece', 'huggingface_hub', 'lerobot'}"
    program = f"""import sys, trilith, trilith._cli
print('trilith.pi05' in sys.modules, trilith.pi05.Policy.__name__, {extras} & sys.modules.keys())"""
    assert output_of(start_python("-c", program)) == "False Policy set()\n"


def test_the_public_members_are_those_that_are_documented():
    members = "load from_state_dict infer sample warm_up calibrate save_calibration fork chunk dtype device metadata"
    members += " max_delay"
    assert {name for name in vars(Policy) if not name.startswith("_")} == set(members.split())
    with pytest.raises(TypeError, match=r"Policy\.load"):
        Policy("lerobot/pi05_base", dtype="fp8")


def test_infer_repeats_with_the_same_noise_or_seed_and_leaves_the_observation_alone(
    lerobot_folder, quick_device, noise
):
    policy, observation = Policy.load(lerobot_folder, device=quick_device, steps=2), libero_observation()
    before = copy.deepcopy(observation)
    first = policy.infer(observation, noise=noise)
    assert first["actions"].shape == (CHUNK, 7)
    assert first["policy_timing"]["infer_ms"] > 0
    torch.manual_seed(1)
    drawn = policy.infer(observation)["actions"]
    assert (drawn != first["actions"]).all()
    torch.manual_seed(1)
    np.testing.assert_array_equal(policy.infer(observation)["actions"], drawn)
    np.testing.assert_array_equal(policy.infer(observation, noise=noise.double().numpy())["actions"], first["actions"])
    np.testing.assert_equal(observation, before)


def test_threads_get_their_own_actions(lerobot_folder, quick_device, noise):
    policy = Policy.load(lerobot_folder, device=quick_device, steps=1)

    def actions_for(seed):
        observation = libero_observation(seed) | {
            "prompt": "go " * (9 * seed + 1),
            "observation/image": frame(seed, 70, 70),
        }
        return policy.infer(observation, noise=noise)["actions"]

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(actions_for, range(4)))
    np.testing.assert_array_equal(together, [actions_for(seed) for seed in range(4)])


def test_sample_returns_a_fresh_tensor_on_the_policy_s_device(quick_device):
    policy = Policy.from_state_dict(tiny_weights(), chunk=CHUNK, device=quick_device, steps=1)
    inputs = random_inputs(TINY, 1, 5, CHUNK)
    first = policy.sample(*inputs)
    kept = first.clone()
    policy.sample(*random_inputs(TINY, 1, 5, CHUNK))
    assert (first.shape, first.dtype, first.device) == ((CHUNK, 32), torch.float32, policy.device)
    assert first.equal(kept)
    assert first.equal(policy.sample(*(tensor.numpy() for tensor in inputs)))
    with pytest.raises(ArgumentError, match="no tokenizer"):
        policy.infer(libero_observation())


@pytest.mark.filterwarnings("ignore:overflow")
def test_non_finite_actions_raise(lerobot_folder, quick_device):
    weights = tiny_weights() | {"action_out_proj.bias": torch.full((32,), torch.inf)}
    with pytest.raises(NonFiniteActionsError):
        Policy.from_state_dict(weights, chunk=1, device=quick_device, steps=1).sample(*random_inputs(TINY, 1, 5, 1))
    policy = Policy.load(lerobot_folder, device=quick_device, steps=1, relative_actions=[0], allow=["far_state"])
    with pytest.raises(NonFiniteActionsError):
        policy.infer(libero_observation() | {"observation/state": np.full(8, 1e300)})


@pytest.mark.parametrize("prompt", [PROMPT.encode(), np.asarray(PROMPT), [PROMPT]])
def test_observations_as_lerobot_and_numpy_hold_them(lerobot_folder, network, prompt):
    policy, observation = Policy.load(lerobot_folder), libero_observation()
    policy.infer(observation)
    tokens = network.tokens
    batched = {key: torch.from_numpy(value)[None] for key, value in observation.items() if key != "prompt"}
    policy.infer(batched | {"prompt": prompt})
    assert network.tokens == tokens


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"observation/wrist_image": None}, "lacks observation/wrist_image; it has observation/image"),
        ({"observation/image": "photo.png"}, "observation/image is a str"),
        ({"observation/state": np.zeros(7)}, "has 7 numbers, but the checkpoint's has 8"),
        ({"observation/state": np.zeros((2, 4))}, r"shape \(2, 4\)"),
        ({"observation/state": [0, [1, 2]]}, "not an array"),
        ({"observation/state": [0] * 7 + [np.nan]}, "Inf or NaN"),
        ({"prompt": None}, "lacks prompt"),
        ({"prompt": " \n"}, "prompt is empty"),
        (
            {"prev_chunk_left_over": np.zeros((2, 7)), "inference_delay": 2},
            "guided real-time chunking is not supported",
        ),
        ({"noise": np.zeros((CHUNK, 7))}, r"noise is .* \(4, 32\)"),
        ({"prompt": 5}, "prompt is a int"),
        ({"prompt": b"\xff"}, "UTF-8"),
        ({"prompt": "\ud800"}, "UTF-8"),
        ({"prompt": "a" * 10_001}, "10001 characters"),
    ],
)
def test_a_bad_observation_is_named(lerobot_folder, network, changes, message):
    with pytest.raises(ArgumentError, match=message):
        Policy.load(lerobot_folder).infer(libero_observation() | changes)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("images", torch.zeros(4, 3, 224, 224), r"shape \(4, 3, 224, 224\)"),
        ("images", torch.zeros(1, 224, 224, 3), "shape"),
        ("images", torch.zeros(1, 3, 224, 224, dtype=torch.uint8), "uint8"),
        ("images", torch.full((1, 3, 224, 224), 255.0), "from -1 to 1"),
        ("images", torch.full((1, 3, 224, 224), torch.nan), "nan"),
        ("tokens", torch.tensor([0, 512]), "from 0 to 511"),
        ("tokens", [-1], "from -1"),
        ("tokens", torch.zeros(0, dtype=torch.long), "1 to 200"),
        ("tokens", torch.zeros(201, dtype=torch.long), "1 to 200"),
        ("tokens", torch.zeros(3), "whole numbers"),
        ("noise", torch.zeros(CHUNK, 7), r"\(4, 32\)"),
        ("noise", torch.full((CHUNK, 32), torch.inf), "Inf or NaN"),
        ("noise", torch.zeros(CHUNK, 32, requires_grad=True), "gradient"),
    ],
)
def test_a_bad_argument_of_sample_is_named(network, name, value, message):
    arguments = dict(zip(("images", "tokens", "noise"), random_inputs(TINY, 1, 5, CHUNK), strict=True))
    with pytest.raises(ArgumentError, match=f"^{name} .*{message}"):
        Policy.from_state_dict(tiny_weights(), chunk=CHUNK).sample(**arguments | {name: value})


@pytest.mark.parametrize(
    "option",
    [
        {"dtype": "int8"},
        {"device": "tpu"},
        {"calibration": "scales.safetensors"},
        {"state_in_prompt": "false"},
        {"robot": "ur5"},
        {"cameras": "top"},
        {"cameras": {"top": "image"}},
        {"cameras": ["top", "top"]},
        {"relative_actions": [True, False]},
        {"relative_actions": True},
        {"steps": 0},
        {"max_delay": -1},
        {"allow": "far_state"},
        {"allow": ["everything"]},
        {"reset_pose": [0, float("inf")]},
        {"on_saturation": "clip"},
        {"chunk": 2.5},
        {"image_padding": float("nan")},
    ],
)
def test_a_bad_option_is_named_before_any_file_is_read(tmp_path, option):
    with pytest.raises(ArgumentError, match=f"^{next(iter(option))} is"):
        Policy.load(tmp_path / "absent", **option)
