"""Servers on loopback, and openpi's own client."""

import asyncio
import contextlib
import functools
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import msgpack
import numpy as np
import pytest
from aiohttp.test_utils import TestServer as Listener
from openpi_client.msgpack_numpy import packb, unpackb
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from safetensors.numpy import save_file
from support import checkpoints
from support.checkpoints import CHUNK, aloha_observation, droid_observation, libero_observation
from support.processes import start_python
from websockets.asyncio.client import connect as connect_to
from websockets.exceptions import ConnectionClosed, InvalidStatus

from trilith._cli.policy import _columns_in
from trilith._errors import ArgumentError
from trilith.pi05 import Policy, _wire
from trilith.pi05._server import Server

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:openpi_client")

HOST, KEY = "127.0.0.1", "s3cret"


def start_server(folder, *options):
    process = start_python("-m", "trilith", "serve", folder, "--port", "0", "--steps", "1", *options)
    remarks = []
    for line in process.stderr:
        if line.startswith(f"trilith: serving on ws://{HOST}:"):
            return process, int(line.rpartition(":")[2])
        remarks.append(line)
    pytest.fail("".join(remarks))


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    """Of a server for LIBERO, whose actions' statistics leave no room for the noise: each row is 0 to 6."""
    folder = checkpoints.save_openpi(tmp_path_factory.mktemp("served"))
    actions = dict.fromkeys(("q01", "q99"), tuple(range(7)))
    (file,) = folder.rglob("norm_stats.json")
    checkpoints.edit_json(file, lambda content: content["norm_stats"].update(actions=actions))
    options = [
        "--no-state-in-prompt",
        "--relative-actions",
        "0-1,3",
        "--default-prompt",
        "go",
        "--max-message-mib",
        "1",
    ]
    process, port = start_server(folder, "--api-key", KEY, "--max-delay", "2", *options)
    yield port
    process.terminate()
    assert "Traceback" not in process.communicate()[1]
    assert process.returncode == 0


@pytest.fixture
def connect(port):
    clients = []

    def new_client(api_key=KEY):
        clients.append(WebsocketClientPolicy(HOST, port, api_key))
        return clients[-1]

    yield new_client
    for client in clients:
        client._ws.close()


def assert_answers(client, seed=0):
    observation = libero_observation(seed)
    result = client.infer(observation)
    row = np.arange(7) + observation["observation/state"][:7] * [1, 1, 0, 1, 0, 0, 0]
    np.testing.assert_allclose(result["actions"], np.tile(row, (CHUNK, 1)), atol=1e-4)
    return result


def test_metadata_then_actions_and_times(connect):
    client = connect()
    assert client.get_server_metadata() == {"model": "pi05", "chunk": CHUNK, "dtype": "bf16", "max_delay": 2}
    first, second = assert_answers(client), assert_answers(client, 1)
    assert set(first["server_timing"]) == {"infer_ms"}
    assert second["server_timing"]["prev_total_ms"] >= first["server_timing"]["infer_ms"]
    assert first["server_timing"]["infer_ms"] > first["policy_timing"]["infer_ms"] > 0
    assert client.infer(libero_observation() | {"prompt": None})["actions"].shape == (CHUNK, 7)


def test_a_reply_begins_with_the_actions_that_are_held(connect):
    client, observation = connect(), libero_observation()
    earlier = client.infer(observation)["actions"]
    nudged = earlier[1:] + np.float32(1e-3)
    actions = client.infer(observation | {"prev_chunk_left_over": nudged, "inference_delay": 2})["actions"]
    np.testing.assert_array_equal(actions[:2], nudged[:2])
    np.testing.assert_allclose(actions[2:], earlier[2:], atol=1e-4)


TIMES = {
    "stamps": np.array(["2025-01-02T03:04:05", "NaT"], "M8[ns]"),
    "day": np.array("2025-01-02", ">M8[D]"),
    "ticks": np.array([[1, -2]], "m8[10ms]"),
    "now": np.datetime64(1735787045000000006, "ns"),
    "delay": np.timedelta64(5, "ns"),
    "never": np.datetime64("NaT"),
}


def test_an_observation_may_carry_times(connect):
    assert connect().infer(libero_observation() | TIMES)["actions"].shape == (CHUNK, 7)
    for name, value in _wire.decode(packb(TIMES)).items():
        np.testing.assert_array_equal(value, TIMES[name], strict=True)


def test_health_needs_no_key(port):
    connection = HTTPConnection(HOST, port)
    connection.request("GET", "/healthz")
    response = connection.getresponse()
    assert (response.status, response.read()) == (200, b"OK\n")


@pytest.mark.parametrize("key", [None, "wrong", KEY + "x", "sécret"])
def test_the_policy_needs_the_key(connect, key):
    with pytest.raises(InvalidStatus, match="401"):
        connect(key)


def test_clients_at_once_get_their_own_answers(connect):
    with ThreadPoolExecutor(3) as pool:
        assert len(list(pool.map(assert_answers, [connect() for _ in range(3)], range(3)))) == 3


def array(**changes):
    entries = {"__ndarray__": True, "data": bytes(8), "dtype": "<f4", "shape": [2]} | changes
    return msgpack.packb({"observation/state": {name.encode(): value for name, value in entries.items()}})


def test_a_bad_message_gets_an_error_and_disturbs_no_other_client(connect):
    bystander = connect()
    for message, error in [
        ("hello", "binary msgpack is needed"),
        (b"\xc1", "cannot be read: FormatError"),
        (packb({"observation/image": [[{}] * 4000] * 200}), "more than 4096 items"),
        (b"\x91" * 5000, "cannot be read"),
        (packb(libero_observation())[:-1], "cannot be read"),
        (packb([1]), "a list, but a map is needed"),
        (array(dtype="|O"), "dtype is '|O'"),
        (array(dtype="<c8"), "dtype is '<c8'"),
        (array(dtype="<M8[ages]"), "cannot be read"),
        (packb(libero_observation() | {"observation/state": np.zeros(8, "m8[ns]")}), "real numbers are needed"),
        (array(dtype="<f3"), "cannot be read"),
        (array(shape=[2**40]), "cannot be read"),
        (array(shape=[-1]), "a list of sizes"),
        (array(data=None), "data as bytes"),
        (packb(droid_observation()), "lacks observation/image"),
        (packb(libero_observation() | {"observation/state": np.full(8, np.nan)}), "Inf or NaN"),
        (packb(libero_observation() | {"observation/state": np.full(8, 90.0)}), "far outside the training range"),
        (packb(libero_observation() | {"prompt": "go on " * 200}), "the checkpoint takes 200"),
        (packb(libero_observation() | {"prompt": ""}), "the prompt is empty"),
    ]:
        connection = connect()._ws
        connection.send(message)
        assert error in connection.recv()
        with pytest.raises(ConnectionClosed, match="1011"):
            connection.recv()
    with pytest.raises(RuntimeError, match="lacks observation/image"):
        connect().infer({})
    assert_answers(bystander)


def test_a_message_past_the_limit_or_a_client_that_vanishes_disturbs_no_other(connect):
    bystander, vanishing = connect(), connect()._ws
    with pytest.raises(ConnectionClosed):
        connect().infer(libero_observation() | {"padding": bytes(2**20)})
    vanishing.send(packb(libero_observation()))
    vanishing.socket.shutdown(socket.SHUT_RDWR)
    assert_answers(bystander)


class SlowPolicy:
    """Gives an observation's number back, but not before it is released."""

    metadata, device = {"model": "pi05"}, "cpu"

    def __init__(self):
        self.begun, self.released = [], threading.Event()

    def fork(self):
        return self

    def infer(self, observation):
        self.begun.append(observation["number"])
        self.released.wait(60)
        if observation["number"] < 0:
            raise ArgumentError("the number is negative")
        return {"number": observation["number"]}


@contextlib.asynccontextmanager
async def slow_server():
    """Its policy, and a way to connect. No task may outlive the clients."""
    policy = SlowPolicy()
    server = Server(policy, api_key=None, max_bytes=2**21)
    async with asyncio.timeout(60), Listener(server.application(), host=HOST) as listener:
        tasks, clients = asyncio.all_tasks(), []

        async def new_client(**options):
            clients.append(await connect_to(f"ws://{HOST}:{listener.port}", proxy=None, **options))
            assert unpackb(await clients[-1].recv())["model"] == "pi05"
            return clients[-1]

        try:
            yield policy, new_client
        finally:
            policy.released.set()
            await asyncio.gather(*(client.close() for client in clients))
        await until(lambda: asyncio.all_tasks() == tasks)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


async def send(client, numbers, padding=0):
    for number in numbers:
        await client.send(packb({"number": number, "padding": bytes(padding)}))


async def answers(client, count):
    return [unpackb(await client.recv())["number"] for _ in range(count)]


def in_a_loop(test):
    return functools.wraps(test)(lambda **arguments: asyncio.run(test(**arguments)))


@in_a_loop
async def test_pings_are_answered_during_an_inference_and_in_the_queue():
    async with slow_server() as (policy, new_client):
        first, second = [await new_client(ping_interval=0.1, ping_timeout=1) for _ in range(2)]
        await send(first, range(9))
        await send(second, [9])
        await asyncio.sleep(2)
        policy.released.set()
        assert (await answers(first, 9), await answers(second, 1)) == (list(range(9)), [9])


@in_a_loop
async def test_a_client_that_runs_ahead_is_held_back_and_loses_nothing():
    async with slow_server() as (policy, new_client):
        client = await new_client()
        sending = asyncio.create_task(send(client, range(100), padding=2**20))
        await asyncio.wait([sending], timeout=2)
        assert not sending.done()
        policy.released.set()
        assert await answers(client, 100) == list(range(100))


@in_a_loop
async def test_an_error_comes_after_the_earlier_answers_and_ends_the_rest():
    async with slow_server() as (policy, new_client):
        client = await new_client()
        await send(client, [0, 1, -1, *range(2, 20)])
        policy.released.set()
        assert (await answers(client, 2), await client.recv()) == ([0, 1], "the number is negative")
        with pytest.raises(ConnectionClosed, match="1011"):
            await client.recv()
        assert policy.begun == [0, 1, -1]


@pytest.mark.parametrize("says_goodbye", [True, False])
@in_a_loop
async def test_the_work_of_a_client_that_leaves_is_dropped(says_goodbye):
    async with slow_server() as (policy, new_client):
        staying = await new_client()
        await send(staying, [0])
        await until(lambda: policy.begun)
        tasks, leaving = asyncio.all_tasks(), await new_client()
        await send(leaving, [1, 2, 3])
        await (await leaving.ping())
        if says_goodbye:
            await leaving.close()
        leaving.transport.abort()
        await until(lambda: asyncio.all_tasks() == tasks)
        await send(staying, [4])
        policy.released.set()
        assert await answers(staying, 2) == policy.begun == [0, 4]


@in_a_loop
async def test_a_client_that_leaves_while_held_back_is_noticed_at_an_answer():
    async with slow_server() as (policy, new_client):
        client = await new_client()
        await send(client, range(50))
        await until(lambda: policy.begun)
        client.transport.abort()
    assert policy.begun in ([0], [0, 1])


@in_a_loop
async def test_aloha_s_client_gets_its_reset_pose_and_hears_of_a_camera_that_vanishes(tmp_path):
    folder = checkpoints.save_openpi(tmp_path, asset="trossen", sizes=(14, 14), chunk=50)
    policy = Policy.load(folder, openpi_config="pi05_aloha", steps=1, allow=["empty_prompt"])
    two, one = aloha_observation("cam_high", "cam_left_wrist"), aloha_observation("cam_high")
    async with Listener(Server(policy, api_key=None, max_bytes=2**21).application(), host=HOST) as listener:
        address = f"ws://{HOST}:{listener.port}"
        async with connect_to(address, proxy=None) as first, connect_to(address, proxy=None) as second:
            for client, observation in (first, two), (second, one):
                assert unpackb(await client.recv())["reset_pose"] == [0, -1.5, 1.5, 0, 0, 0]
                await client.send(packb(observation | {"prompt": ""}))
                reply = unpackb(await client.recv())
                assert (reply["actions"].shape, reply["faults"]) == ((50, 14), ["empty_prompt"])
            await first.send(packb(one))
            assert "images/cam_left_wrist has vanished" in await first.recv()


def test_droid_without_a_key_and_an_interrupt_with_a_client_connected(tmp_path):
    folder = checkpoints.save_openpi(tmp_path, asset="droid", sizes=(8, 8), chunk=15)
    process, port = start_server(folder, "--openpi-config", "pi05_droid")
    try:
        client = WebsocketClientPolicy(HOST, port)
        assert client.infer(droid_observation())["actions"].shape == (15, 8)
        with pytest.raises(RuntimeError, match="lacks prompt"):
            WebsocketClientPolicy(HOST, port).infer(droid_observation() | {"prompt": None})
        start = time.perf_counter()
        process.send_signal(signal.SIGINT)
        with pytest.raises(ConnectionClosed, match="1001"):
            client._ws.recv()
        assert process.wait() == 0
        assert time.perf_counter() - start < 20
    finally:
        process.kill()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--device cpu", "needs state_in_prompt, relative_actions."),
        ("--state-in-prompt --relative-actions none --dtype fp8 --device cpu", "give a saved calibration"),
        ("--relative-actions 5-2", "--relative-actions is '5-2'"),
        ("--reset-pose 0,up", "--reset-pose is '0,up'"),
        ("--cameras a,a", "cameras is ['a', 'a']"),
        ("--api-key=", "--api-key must be"),
    ],
)
def test_what_stops_it_from_starting_is_one_line(command, tmp_path, options, message):
    run = command(f"serve {checkpoints.save_openpi(tmp_path / 'checkpoint')} --port 0 {options}")
    assert (run.status, len(run.remarks)) == (1, 1)
    assert message in run.remarks[0]


@pytest.mark.parametrize("share", [0.5, 1.5])
def test_weights_past_a_memory_cap_are_one_line(capped_command, tmp_path, share):
    folder = checkpoints.save_openpi(tmp_path / "checkpoint")
    save_file({"weight": np.zeros(2**27, "u1")}, folder / "model.safetensors")
    line = f"serve {folder} --port 0 --state-in-prompt --relative-actions none --device cpu"
    run = capped_command(line, share * 2**27)
    assert run == (1, "", ["trilith: the work does not fit in memory"])


def test_an_empty_key_in_the_environment_does_not_open_the_server(command, monkeypatch):
    monkeypatch.setenv("TRILITH_API_KEY", "")
    run = command("serve ./absent --port 0")
    assert run.status == 1
    assert "TRILITH_API_KEY is empty" in run.remarks[0]


def test_a_port_in_use_is_met_before_the_checkpoint_is_read(command):
    with socket.create_server((HOST, 0)) as taken:
        run = command(f"serve ./absent --port {taken.getsockname()[1]}")
    assert run.status == 1
    assert "cannot listen on 127.0.0.1" in run.remarks[0]


def test_no_columns_differ_from_no_choice():
    assert [_columns_in(text) for text in (None, "none", "0-2, 7")] == [None, [], [0, 1, 2, 7]]
