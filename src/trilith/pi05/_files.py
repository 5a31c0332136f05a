"""Finding and reading a checkpoint's files, in a folder or on the Hugging Face hub."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from torch import Tensor

from trilith._errors import require_extra
from trilith.pi05._errors import CheckpointError, MissingOptionError
from trilith.pi05._options import PathName, is_path

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
PARAMS = "params"
PALIGEMMA = "google/paligemma-3b-pt-224"

_TOKENIZERS = ("tokenizer.model", "paligemma_tokenizer.model", "tokenizer.json")
_SMALL_FILES = ("*.json", "policy_*.safetensors", *_TOKENIZERS, "tokenizer/*", f"*{PARAMS}/_METADATA")
_WHERE_TO_GET_IT = f"{PALIGEMMA} needs a login; the same file is public at gs://big_vision/paligemma_tokenizer.model"


def checkpoint_folder(source: PathName, revision: str | None = None) -> Path:
    """From the hub only the small files come at first, so that a refusal does not wait for gigabytes."""
    return _folder(source, _SMALL_FILES, revision)


def large_file(source: PathName, folder: Path, name: str) -> Path:
    """From the same revision as the small files, whose folder is named after it."""
    if Path(source).expanduser().is_dir():
        return folder / name
    from huggingface_hub import hf_hub_download

    with _naming_failure(f"the hub did not give {name} of {source}"):
        return Path(hf_hub_download(str(source), name, revision=folder.name))


def large_folder(source: PathName, folder: Path, name: str) -> Path:
    """As `large_file`, with all that is in it. If the hub is out of reach, an earlier download may serve."""
    if not Path(source).expanduser().is_dir():
        from huggingface_hub import snapshot_download

        was_fetched = any(path.is_dir() for path in (folder / name).iterdir())  # the small files are at its top
        failure = _naming_failure(f"the hub did not give {name} of {source}")
        with contextlib.suppress(Exception) if was_fetched else failure:  # its reader notices what is missing
            snapshot_download(str(source), revision=folder.name, allow_patterns=f"{name}/*")
    return folder / name


def has_file(source: PathName, folder: Path, name: str) -> bool:
    """A folder from the hub has only what was fetched, so the hub is asked too."""
    if not (folder / name).exists() and not Path(source).expanduser().is_dir():
        from huggingface_hub import file_exists

        with contextlib.suppress(Exception):  # out of reach, the cache is all there is; each HTTP client has its errors
            return bool(file_exists(str(source), name, revision=folder.name))
    return (folder / name).exists()


def tokenizer_file(choice: PathName | None, folder: Path, trained_with: str = PALIGEMMA, bundle: str = "") -> Path:
    """The caller's; else one in the checkpoint's folder `bundle`, or beside that; else PaliGemma's, from the hub."""
    if choice is not None:
        path = Path(choice).expanduser()
        if found := path if path.is_file() else _tokenizer_in(_folder(choice, _TOKENIZERS)):
            return found
        raise CheckpointError(f"tokenizer is {str(choice)!r}, which has no tokenizer.model or tokenizer.json")
    if found := _tokenizer_in(folder / bundle) or _tokenizer_in(folder):
        return found
    if bundle:
        raise MissingOptionError("tokenizer", f"the checkpoint's own, which is missing from {folder / bundle}")
    if trained_with != PALIGEMMA:
        raise MissingOptionError("tokenizer", f"its model. The checkpoint's tokenizer_name is {trained_with!r}")
    try:
        return tokenizer_file(PALIGEMMA, folder)
    except CheckpointError as error:
        raise MissingOptionError("tokenizer", f"the folder has no tokenizer.model. {_WHERE_TO_GET_IT}") from error


def existing(path: Path) -> Path:
    """The path, if it is a file."""
    if not path.is_file():
        raise CheckpointError(f"there is no file {path}")
    return path


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """A .safetensors file's tensors, which are mapped and not copied, and its metadata."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(existing(path), "pt") as file:
            names = file.keys()
            return {name: file.get_tensor(name) for name in names}, file.metadata() or {}
    except SafetensorError as error:
        raise CheckpointError(f"{path} is cut short, is a Git LFS pointer, or is not safetensors: {error}") from error


def _tokenizer_in(folder: Path) -> Path | None:
    return next((folder / name for name in _TOKENIZERS if (folder / name).is_file()), None)


def _folder(source: PathName, patterns: tuple[str, ...], revision: str | None = None) -> Path:
    if not is_path(source) or source == "":
        raise CheckpointError(f"a folder or a name on the hub is needed, and {source!r} is neither")
    path = Path(source).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise CheckpointError(f"{path} is a file, but the folder that holds it is needed")
    if str(source).startswith("gs://"):
        raise CheckpointError(f"{source} is not fetched: copy it to a folder, with gcloud storage cp --recursive")
    if not isinstance(source, str) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source):
        raise CheckpointError(f"there is no folder {path}")
    require_extra("pi05", "huggingface_hub")
    from huggingface_hub import snapshot_download

    with _naming_failure(f"there is no folder {source}, and the hub did not give that model"):
        return Path(snapshot_download(source, revision=revision, allow_patterns=list(patterns)))


@contextlib.contextmanager
def _naming_failure(problem: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise CheckpointError(f"{problem}: {' '.join(str(error).split())}") from error
