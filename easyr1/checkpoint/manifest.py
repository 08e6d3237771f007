"""`checkpoint.json`: the trainer's state, and the size and checksum of every file that a resume reads."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import xxhash

from easyr1.files import require_version, write_atomically
from easyr1.messages import UserError

FORMAT_VERSION = 2  # `migration.py` reads the earlier ones
MANIFEST = "checkpoint.json"
# A rank hashes its file as it writes it, and leaves the digest beside it, so that no tensor is read back.
DIGEST_SUFFIX = ".xxh3"
# Exports live here. They are added, replaced and edited later, and a resume does not read them.
_UNLISTED_FOLDER = "actor/huggingface"


class Damaged(UserError):
    """A checkpoint is incomplete, or is not what was written."""

    def __init__(self, folder: Path, problem: str) -> None:
        super().__init__(folder, problem)

    def __str__(self) -> str:
        return f"{self.args[0]} is damaged: {self.args[1]}."


def write_manifest(folder: Path, step: int, state: dict[str, Any]) -> None:
    """Write the manifest of a checkpoint whose other files are all there."""
    files = [
        path
        for path in sorted(folder.rglob("*"))
        if path.is_file() and path.suffix != DIGEST_SUFFIX and not path.is_relative_to(folder / _UNLISTED_FOLDER)
    ]
    with ThreadPoolExecutor(16) as pool:
        digests = list(pool.map(_collect_digest, files))
    entries = {
        path.relative_to(folder).as_posix(): {"bytes": path.stat().st_size, "xxh3_128": digest}
        for path, digest in zip(files, digests, strict=True)
    }
    _write(folder, {"format_version": FORMAT_VERSION, "step": step, "files": entries, "state": state})


def replace_state(folder: Path, state: dict[str, Any]) -> None:
    """Replace the trainer's state in a finished checkpoint, atomically. The new one is of the present version."""
    _write(folder, read_manifest(folder) | {"format_version": FORMAT_VERSION, "state": state})


def _write(folder: Path, content: dict[str, Any]) -> None:
    """Write a manifest, with a checksum of its own content."""
    content = json.loads(json.dumps(content))  # this turns integer keys into strings, as a reader will see them
    write_json(folder / MANIFEST, {**content, "xxh3_128": _content_digest(content)})


def write_json(path: Path, content: Any) -> None:
    write_atomically(path, (json.dumps(content, indent=2) + "\n").encode())


def read_manifest(folder: Path) -> dict[str, Any]:
    """A checkpoint's manifest, checked against its own checksum. The files that it lists are not checked."""
    try:
        content = json.loads((folder / MANIFEST).read_bytes())
        require_version(content["format_version"], FORMAT_VERSION, folder)
        digest = content.pop("xxh3_128")
    except FileNotFoundError:
        raise Damaged(folder, f"{MANIFEST} is missing") from None
    except (ValueError, KeyError, TypeError):
        raise Damaged(folder, f"{MANIFEST} cannot be read") from None
    if digest != _content_digest(content):
        raise Damaged(folder, f"{MANIFEST} fails its checksum")
    return content


def verify_files(folder: Path, manifest: dict[str, Any]) -> None:
    """Raise `Damaged` unless every listed file has its size and checksum."""
    files = manifest["files"]
    for name, entry in files.items():
        if not (folder / name).is_file():
            raise Damaged(folder, f"{name} is missing")
        size = (folder / name).stat().st_size
        if size != entry["bytes"]:
            raise Damaged(folder, f"{name} has {size} bytes instead of {entry['bytes']}")
    with ThreadPoolExecutor(16) as pool:  # reading and hashing both release the GIL
        digests = {name: pool.submit(file_digest, folder / name) for name in files}
    for name, digest in digests.items():
        if error := digest.exception():
            raise Damaged(folder, f"{name} cannot be read ({error})")
        if digest.result() != files[name]["xxh3_128"]:
            raise Damaged(folder, f"{name} fails its checksum")


def _content_digest(content: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())


def _collect_digest(path: Path) -> str:
    """A file's digest: the one that its writer left beside it, which is then removed, or else a computed one."""
    digest_file = path.with_name(path.name + DIGEST_SUFFIX)
    if not digest_file.exists():
        return file_digest(path)
    digest = digest_file.read_text()
    digest_file.unlink()
    return digest


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def files_digest(manifest: dict[str, Any]) -> str:
    """A short hash of a checkpoint's files, which tells two saves of one step apart."""
    return xxhash.xxh32_hexdigest(json.dumps(manifest["files"], sort_keys=True).encode())
