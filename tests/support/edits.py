"""Small changes to a checkpoint on disk, most of them harmful."""

import json
import os
from contextlib import contextmanager
from pathlib import Path

from support import tensors

# What a failed download leaves in place of a file, by the word that names it.
BAD_DOWNLOADS = {
    "LFS": f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n",
    "HTML": "<!DOCTYPE html>\n<html><body>Please sign in</body></html>",
    "empty": "",
}


@contextmanager
def editing_json(path):
    value = json.loads(Path(path).read_text())
    yield value
    Path(path).write_text(json.dumps(value))


@contextmanager
def editing_weights(folder):
    weights = tensors.load(folder / "model.safetensors")
    yield weights
    tensors.save(folder / "model.safetensors", weights)


def flip_bit(path, tensor=None):
    """Flips the lowest bit of `tensor`'s first byte, or else of the file's last."""
    header, start = tensors.read_header(path)
    data = bytearray(Path(path).read_bytes())
    data[start + header[tensor]["data_offsets"][0] if tensor else -1] ^= 1
    Path(path).write_bytes(data)


def forge_checksum(shard):
    """Makes the record of a shard file of one block agree with whatever it now holds."""
    data = shard.read_bytes()[tensors.read_header(shard)[1] :]
    with editing_json(shard.with_name(shard.name.partition("-part")[0] + ".json")) as record:
        record["files"][shard.name]["block_checksums"] = f"{tensors.crc32c(data):08x}"


def drop_last_byte(path):
    os.truncate(path, os.path.getsize(path) - 1)


def write_layout(rules):
    Path("layout.json").write_text(json.dumps(rules))
    return "--layout layout.json"


def put_files(folder, names, text="mine"):
    for name in names:
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(text)
