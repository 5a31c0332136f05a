"""The pi0.5 policy on random weights, whole and by stage, beside lean PyTorch under `torch.compile`; and `infer`."""

import io
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trilith._bench.accuracy import relative_error
from trilith._bench.pi05_baseline import Baseline
from trilith._bench.suite import OURS, Shape, Suite, Workload
from trilith.pi05 import Policy
from trilith.pi05._checkpoint import describe
from trilith.pi05._checkpoint.description import Description
from trilith.pi05._faults import Faults
from trilith.pi05._layout import ACTION_WIDTH, EMBEDDING, IMAGE_SIZE, STEPS
from trilith.pi05._network.projection import Storage
from trilith.pi05._network.saturation import FP8
from trilith.pi05._options import Options
from trilith.pi05._random import FULL, TINY, random_state_dict
from trilith.pi05._robots import ROBOTS
from trilith.pi05._tokenizer import BOS
from trilith.pi05._weights import read_weights

_COMPILED, _NETWORK = "torch.compile", "network alone"
_TYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", FP8: "fp8"}
_CALLS_A_ROUND, _CYCLES_A_ROUND = 2, 8
_SAMPLES = 8
_LIBERO = ROBOTS["libero"]
_PROMPT = "put the bowl on the plate"

_Inputs = tuple[Tensor, Tensor, Tensor]
"""As for `Policy.sample`."""


def _weights_on(device: torch.device) -> dict[str, Tensor]:
    """A CPU gets a tiny model."""
    return random_state_dict(FULL if device.type == "cuda" else TINY, device=device, dtype=torch.bfloat16)


def _new_inputs(shape: Shape, device: torch.device) -> _Inputs:
    views, tokens, chunk = shape
    images = torch.rand(views, 3, IMAGE_SIZE, IMAGE_SIZE, device=device) * 2 - 1
    ids = torch.randint(TINY.vocabulary, (tokens,), device=device)
    return images, ids, torch.randn(chunk, ACTION_WIDTH, device=device)


def _calibrated(weights: Mapping[str, Tensor], shape: Shape, dtype: torch.dtype, device: torch.device) -> Policy:
    policy = Policy.from_state_dict(weights, chunk=shape[2], dtype=_TYPE_NAMES[dtype], device=device)
    policy.calibrate(_new_inputs(shape, device) for _ in range(_SAMPLES))
    policy.sample(*_new_inputs(shape, device))  # which checks the shape
    return policy


def _network(shape: Shape, dtype: torch.dtype, device: torch.device) -> Workload:
    weights, inputs = _weights_on(device), [_new_inputs(shape, device) for _ in range(_CALLS_A_ROUND)]
    policy = _calibrated(weights, shape, dtype, device)
    exact = _in_float32(weights, device)(*inputs[0]).double()
    return Workload(
        inputs=inputs,
        calls={OURS: partial(_unchecked, policy), _COMPILED: _replayed(weights, _new_inputs(shape, device))},
        error=lambda _, actions: relative_error(actions, exact),
    )


def _stage(stack: str, shape: Shape, dtype: torch.dtype, device: torch.device) -> Workload:
    weights, inputs = _weights_on(device), _new_inputs(shape, device)
    network = _calibrated(weights, shape, dtype, device)._sampler.network
    exact = _in_float32(weights, device).stage(stack, *inputs)().double()
    ours = network.stage(stack, inputs[0].movedim(1, -1), *inputs[1:])
    compiled = _compiled(weights, device).stage(stack, *inputs)
    return Workload(
        inputs=[None] * _CALLS_A_ROUND,  # a stack's weights are many times L2's size
        calls={OURS: lambda _: ours(), _COMPILED: lambda _: compiled()},
        error=lambda _, result: relative_error(result, exact),
        in_graph=True,
    )


def _unchecked(policy: Policy, inputs: _Inputs) -> Tensor:
    """Like the baseline, it neither checks values nor waits for the GPU."""
    images, tokens, noise = inputs
    return policy._sampler.network.sample(images.movedim(1, -1), tokens, noise)


def _in_float32(weights: Mapping[str, Tensor], device: torch.device) -> Baseline:
    return Baseline(read_weights(weights), STEPS, Storage(device, torch.float32, has_fp8=False))


def _compiled(weights: Mapping[str, Tensor], device: torch.device) -> Baseline:
    """In BF16. On a CPU it is not compiled."""
    wrap = partial(torch.compile, fullgraph=True, dynamic=False, disable=device.type != "cuda")
    return Baseline(read_weights(weights), STEPS, Storage(device, torch.bfloat16, has_fp8=False), wrap)


def _replayed(weights: Mapping[str, Tensor], buffers: _Inputs) -> Callable[[_Inputs], Tensor]:
    """The compiled baseline, which on a GPU is one CUDA graph."""
    baseline = _compiled(weights, buffers[0].device)
    if not buffers[0].is_cuda:
        return lambda inputs: baseline(*inputs)
    baseline(*buffers)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        actions = baseline(*buffers)

    def replay(inputs: _Inputs, _weights_to_keep: Baseline = baseline) -> Tensor:
        for buffer, given in zip(buffers, inputs, strict=True):
            buffer.copy_(given)
        graph.replay()
        return actions.clone()

    return replay


def _infer(shape: Shape, dtype: torch.dtype, device: torch.device) -> Workload:
    """From LIBERO's observation in host memory, with the state in the prompt, to actions in host memory."""
    weights = _weights_on(device)
    description = _libero_checkpoint(len(weights[EMBEDDING]))
    policy = Policy.__new__(Policy)._build(weights, description, _TYPE_NAMES[dtype], device, Options())

    generator = np.random.default_rng(0)
    observation: dict[str, Any] = {
        key: generator.integers(256, size=(*shape, 3), dtype=np.uint8) for key in _LIBERO.cameras
    }
    observation |= {_LIBERO.state_keys[0]: generator.uniform(-1, 1, _LIBERO.state_size), "prompt": _PROMPT}
    policy.calibrate([observation] * _SAMPLES)
    assert description.translator
    request = description.translator.request_for(observation, device, Faults(()))
    noise = torch.randn(policy.chunk, ACTION_WIDTH)
    images = request.images if request.images.is_floating_point() else request.images / 127.5 - 1
    inputs = images.movedim(-1, 1).to(device), request.tokens.to(device), noise.to(device)
    exact = _in_float32(weights, device)(*inputs).double()[:, : _LIBERO.action_size].cpu()
    return Workload(
        inputs=[inputs] * _CYCLES_A_ROUND,
        calls={
            OURS: lambda _: torch.from_numpy(policy.infer(observation, noise=noise)["actions"]),
            _NETWORK: partial(_unchecked, policy),
        },
        error=lambda _, actions: relative_error(actions[:, : _LIBERO.action_size].cpu(), exact),
    )


def _libero_checkpoint(vocabulary: int) -> Description:
    """Its statistics change no value, and its tokens are single characters."""
    from sentencepiece import SentencePieceTrainer

    SentencePieceTrainer.train(
        sentence_iterator=iter([f"Task: {_PROMPT}, State: 0123456789; Action:"]),
        model_writer=(tokenizer := io.BytesIO()),
        model_type="char",
        bos_id=BOS,
        eos_id=1,
        minloglevel=2,
    )
    sizes = {"state": _LIBERO.state_size, "actions": _LIBERO.action_size}
    statistics = {name: {"q01": [-1] * size, "q99": [1] * size} for name, size in sizes.items()}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tokenizer.model").write_bytes(tokenizer.getvalue())
        options = Options(norm_stats=statistics, openpi_config="pi05_libero", state_in_prompt=True)
        description = describe(Path(folder), options, lambda _: torch.bfloat16)
    assert description.translator
    fitting = description.translator.tokenizer._replace(sizes=range(vocabulary, vocabulary + 1))
    return description._replace(translator=description.translator._replace(tokenizer=fitting))


_SUITE = Suite(
    name="pi05-network",
    dimensions=("views", "tokens", "chunk"),
    shapes=((2, 48, 10), (3, 200, 50)),
    cpu_shapes=((1, 8, 4),),
    dtypes=tuple(_TYPE_NAMES),
    baselines=(_COMPILED,),
    error_name="relative error of the actions",
    elements=lambda _: 1,  # the weights depend on the device; a GPU that lacks room raises
    workload=_network,
)

PI05_SUITES = (
    _SUITE,
    *(
        _SUITE._replace(
            name=f"pi05-{stack}",
            dtypes=(torch.bfloat16, FP8),
            error_name=f"relative error of the {result}",
            workload=partial(_stage, stack),
        )
        for stack, result in {"vision": "image tokens", "prefix": "last layer's values", "expert": "actions"}.items()
    ),
    _SUITE._replace(
        name="pi05-infer",
        dimensions=("height", "width"),
        shapes=((224, 224), (480, 640)),
        cpu_shapes=((224, 224),),
        dtypes=(FP8,),
        baselines=(_NETWORK,),
        workload=_infer,
    ),
)
