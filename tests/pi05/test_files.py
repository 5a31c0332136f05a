import shutil
import sys

import pytest
from support import checkpoints
from support.checkpoints import edit_json, libero_observation

from trilith.pi05 import CheckpointError, Policy
from trilith.pi05._files import PALIGEMMA

pytestmark = pytest.mark.usefixtures("network")

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 7473096344\n"


@pytest.mark.parametrize("damage", [None, lambda _: b"", lambda content: content[:-9], lambda _: LFS_POINTER])
def test_each_missing_or_damaged_file_is_named(lerobot_folder, damage):
    files = sorted(lerobot_folder.iterdir())
    assert len(files) == 7
    for path in files:
        content = path.read_bytes()
        path.unlink()
        if damage:
            path.write_bytes(damage(content))
        with pytest.raises(CheckpointError, match=path.name):
            Policy.load(lerobot_folder)
        path.write_bytes(content)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(lerobot_folder, noise, encoding):
    expected = Policy.load(lerobot_folder).infer(libero_observation(), noise=noise)["actions"]
    for path in lerobot_folder.glob("*.json"):
        path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert (Policy.load(lerobot_folder).infer(libero_observation(), noise=noise)["actions"] == expected).all()


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("_METADATA", "load the folder that holds params"),
        ("29999/params/_METADATA", "holds checkpoints, .* among 29999"),
        ("params.orbax-checkpoint-tmp-3/_METADATA", "is unfinished"),
        ("adapter_config.json", "peft_type"),
        ("pretrained_model/config.json", "policy is in"),
    ],
)
def test_other_kinds_of_folder_are_recognised(tmp_path, entry, message):
    checkpoints.write_json(tmp_path / entry, {})
    with pytest.raises(CheckpointError, match=message):
        Policy.load(tmp_path)


def test_what_is_not_a_folder(lerobot_folder):
    for source, message in [
        (lerobot_folder / "model.safetensors", "the folder that holds it"),
        (lerobot_folder / "absent", "there is no folder"),
        ("nobody/nothing", "no folder nobody/nothing, and the hub did not give"),
        ("gs://a-bucket/pi05_droid", "copy it to a folder"),
        ("", "'' is neither"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            Policy.load(source)


def test_a_checkpoint_and_its_tokenizer_come_from_the_hub(hub, lerobot_folder, noise):
    expected = Policy.load(lerobot_folder).infer(libero_observation(), noise=noise)["actions"]
    shutil.move(lerobot_folder / "tokenizer.model", hub(PALIGEMMA))
    shutil.copytree(lerobot_folder, hub("someone/pi05"), dirs_exist_ok=True)
    assert (Policy.load("someone/pi05").infer(libero_observation(), noise=noise)["actions"] == expected).all()


def test_another_tokenizer_must_be_given(lerobot_folder, tmp_path):
    steps = lerobot_folder / "policy_preprocessor.json"
    edit_json(steps, lambda pipeline: pipeline["steps"][5]["config"].update(tokenizer_name="/their/disk/words"))
    file = shutil.move(lerobot_folder / "tokenizer.model", tmp_path / "tokenizer.model")
    with pytest.raises(CheckpointError, match="tokenizer_name is '/their/disk/words'"):
        Policy.load(lerobot_folder)
    assert Policy.load(lerobot_folder, tokenizer=file).chunk == Policy.load(lerobot_folder, tokenizer=tmp_path).chunk


@pytest.mark.parametrize("size", [400, 600])
def test_a_tokenizer_of_another_size_is_refused(lerobot_folder, size):
    (lerobot_folder / "tokenizer.model").write_bytes(checkpoints.tokenizer_model(size))
    with pytest.raises(CheckpointError, match=f"{size} tokens and the weights have 512"):
        Policy.load(lerobot_folder)


@pytest.mark.parametrize("module", ["huggingface_hub", "safetensors", "sentencepiece"])
def test_a_missing_library_is_named_with_its_extra(monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"needs {module}: .*\[pi05\]"):
        Policy.load("an/example")


def test_jax_s_files_on_the_hub_count_only_if_it_has_no_converted_weights(hub, monkeypatch):
    checkpoints.write_json(hub("someone/jax") / "params/_METADATA", {})
    for is_converted, message in (False, "the weights lack PaliGemma"), (True, "needs chunk"):
        monkeypatch.setattr("huggingface_hub.file_exists", lambda *_, answer=is_converted, **__: answer)
        with pytest.raises(CheckpointError, match=message):
            Policy.load("someone/jax")
