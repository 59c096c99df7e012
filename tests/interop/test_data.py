"""Token files against NumPy, and the order of their samples. Text is in test_data_text.py."""

import collections
import gzip
import io
import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from support.command import HANG_SECONDS, MEASURED, SANITIZED, assert_mentions
from support.data import (
    CANCELLED,
    DAMAGED,
    INVALID,
    REFUSED,
    UNSUPPORTED,
    VOCAB,
    attempt,
    load,
    probe_line,
    refused,
    windows,
)

IDS = np.random.default_rng(0).integers(0, VOCAB, 120)
RAW = IDS.astype("<u2").tobytes()


def npy(array, version=None):
    file = io.BytesIO()
    np.lib.format.write_array(file, np.asanyarray(array), version)
    return file.getvalue()


def llmc(magic, version, dtype, ids=IDS):
    header = np.zeros(256, "<i4")
    header[:3] = magic, version, len(ids)
    return header.tobytes() + ids.astype(dtype).tobytes()


def saved(name, content):
    Path(name).write_bytes(content)
    return name


FORMS = {
    "upper.BIN": RAW,
    "gpt2.bin": llmc(20240520, 1, "<u2"),
    "llama.bin": llmc(20240801, 7, "<u4"),
    "version2.npy": npy(IDS, (2, 0)),
    "version3.NPY": npy(IDS, (3, 0)),
    "cube.npy": npy(IDS.reshape(4, 5, 6)),
    "renamed-npy.bin": npy(IDS),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_samples_and_fingerprint(name):
    data = load(saved(name, FORMS[name]))
    assert data.samples == windows(IDS)
    assert data == load(saved("raw.bin", RAW))


@pytest.mark.parametrize("dtype", [o + k + w for o in "<>" for k in "iu" for w in "1248"])
def test_every_integer_dtype_up_to_its_limits(dtype):
    limits, vocab = np.iinfo(dtype), 2**31 - 1
    ids = np.random.default_rng(1).integers(0, min(limits.max + 1, vocab), 50).astype(dtype)
    assert load(saved("a.npy", npy(ids)), vocab=vocab).samples == windows(ids)

    ids[:], ids[33] = 1, limits.min or limits.max
    offset = len(npy(ids)) - ids[33:].nbytes
    saying = ["token 33 ", f"byte offset {offset})", f"is {ids[33]},", "vocabulary of 100"]
    refused(saved("b.npy", npy(ids)), vocab=100, status=DAMAGED, saying=saying)


@pytest.mark.parametrize(("tokens", "samples"), [(9, 1), (16, 1), (17, 2)])
def test_neighbouring_samples_share_one_token(tokens, samples):
    assert load(saved("a.bin", RAW[: 2 * tokens])).count == samples


def test_long_samples_and_the_last_token_of_a_long_file():
    ids = np.random.default_rng(2).integers(0, VOCAB, 200_003)
    first = load(saved("a.npy", npy(ids)), seq_len=40_000)
    assert first.samples == windows(ids, 40_000)
    ids[-1] = (ids[-1] + 1) % VOCAB
    assert load(saved("a.npy", npy(ids)), count=0).fingerprint != first.fingerprint
    ids[-1] = VOCAB
    refused(saved("a.npy", npy(ids)), status=DAMAGED, saying=["token 200002 ", "is 1000,"])


BAD_FILES = {
    "odd.bin": (RAW[:-1], DAMAGED, "odd size of 239"),
    "cut.bin": (FORMS["gpt2.bin"][:-2], DAMAGED, "truncated", "120 tokens"),
    "header.bin": (FORMS["gpt2.bin"][:100], DAMAGED, "truncated inside"),
    "version.bin": (llmc(20240520, 2, "<u2"), UNSUPPORTED, "version 2"),
    "cut.npy": (npy(IDS)[:-8], DAMAGED, "truncated", "120 tokens"),
    "header.npy": (npy(IDS)[:40], DAMAGED, "truncated inside"),
    "magic.npy": (npy(IDS)[:7], DAMAGED, "truncated inside"),
    "twice.npy": (npy(IDS) * 2, DAMAGED, "extra bytes"),
    "raw.npy": (RAW, DAMAGED, "not a NumPy file"),
    "shape.npy": (npy(IDS).replace(b"(120,)", b"(-12,)"), DAMAGED, "not a size"),
    "future.npy": (npy(IDS).replace(b"NUMPY\1", b"NUMPY\4"), UNSUPPORTED, "version 4"),
    "a.npy": (npy(IDS.astype("<f4")), UNSUPPORTED, "<f4", "floats"),
    "b.npy": (npy(IDS > 5), UNSUPPORTED, "booleans"),
    "c.npy": (npy(IDS.astype(object)), UNSUPPORTED, "objects"),
    "d.npy": (npy(np.zeros(20, [("id", "i4")])), UNSUPPORTED, "structured"),
    "e.npy": (npy(IDS.reshape(10, 12).T), UNSUPPORTED, "Fortran"),
    "f.npy": (npy(7), UNSUPPORTED, "scalar"),
    "none.npy": (npy(IDS[:0]), INVALID, "has 0 tokens"),
    "short.bin": (RAW[:16], INVALID, "has 8 tokens", "needs 9"),
    "zero.txt": (b"", INVALID, "empty"),
    "table.csv": (b"text\nhello\n", UNSUPPORTED, "extension", ".jsonl"),
    "pointer.bin": (b"version https://git-lfs.github.com/spec/v1\n", DAMAGED, "git lfs pull"),
    "packed.bin": (gzip.compress(RAW), UNSUPPORTED, "gzip"),
    "packed.txt.gz": (gzip.compress(b"a"), UNSUPPORTED, "gzip"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_bad_files(name):
    content, status, *saying = BAD_FILES[name]
    refused(saved(name, content), status=status, saying=saying)


def test_an_empty_folder_and_a_missing_file():
    Path("data.bin").mkdir()
    refused("data.bin", status=INVALID, saying=["a folder without data"])
    refused("absent.bin", status=DAMAGED, saying=["missing"])


@pytest.mark.parametrize("dtype", ["<u4", "<i4", "<i8", ">u4", ">i8"])
@pytest.mark.parametrize("vocab", [10, VOCAB, 262_144])
def test_a_raw_file_of_wide_ids_is_read_as_such(dtype, vocab):
    ids = np.random.default_rng(0).integers(0, vocab, 120)
    assert load(saved("a.bin", ids.astype(dtype).tobytes()), vocab=vocab).samples == windows(ids)


def test_wide_ids_after_a_long_run_of_padding():
    ids = np.concatenate([np.zeros(16_381 + 16_384, int), IDS])
    np.save("a.npy", ids)
    data = load(saved("a.bin", ids.astype("<u4").tobytes()), count=0)
    assert data.fingerprint == load("a.npy", count=0).fingerprint
    assert_mentions(data.notes[0], "32-bit")


@pytest.mark.parametrize(
    ("stray", "cut", "saying"), [(65_540, 0, "65540"), (-100, 0, "-100"), (1, 2, "truncated")]
)
def test_a_faulty_file_of_wide_ids_does_not_pass_for_16_bit_ones(stray, cut, saying):
    content = np.append(IDS, stray).astype("<i4").tobytes()
    refused(
        saved("a.bin", content[: len(content) - cut]), vocab=65_536, status=DAMAGED, saying=[saying]
    )


@pytest.mark.parametrize(
    "ids", [IDS, IDS % 2, IDS % 16, 0 * IDS, np.pad(IDS[:3], (0, 99)), np.pad(IDS, (999, 999))]
)
def test_16_bit_ids_that_are_small_or_padded_stay_16_bit(ids):
    data = load(saved("a.bin", ids.astype("<u2").tobytes()))
    assert (data.samples, data.notes) == (windows(ids), [])


@pytest.mark.parametrize(
    ("content", "keeps_time", "status", "saying"),
    [(RAW[::-1], False, REFUSED, "changed"), (b"\xff" * len(RAW), True, DAMAGED, "is 65535")],
    ids=["rewritten", "rewritten-with-its-old-time"],
)
def test_a_file_that_changes_after_opening(content, keeps_time, status, saying):
    os.utime(saved("a.bin", RAW), (1, 1))
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(probe_line("a.bin", wait_for_stdin=1), text=True, **pipes) as probe:
        assert probe.stdout.readline().startswith("samples")
        os.utime(saved("a.bin", content), (1, 1) if keeps_time else None)
        output, error = probe.communicate("\n", HANG_SECONDS)
    assert probe.returncode == status
    assert "inputs" not in output
    assert_mentions(error, "a.bin", saying)


def test_progress_and_cancellation():
    assert load(saved("a.bin", RAW), progress=1).progress[-1] == "240 240 checking data"
    assert attempt("a.bin", progress=1, cancel_at=0).returncode == CANCELLED


@pytest.mark.skipif(SANITIZED, reason="the sanitizers use memory of their own")
def test_memory_does_not_follow_the_size_of_a_token_file():
    os.truncate(saved("a.bin", b""), 128 << 20)
    result = attempt("a.bin", seed=1, count=100, under=MEASURED)
    assert result.returncode == 0
    assert json.loads(result.stdout)["peak"] < 32 << 20


def order(samples, **settings):
    """Which sample each position gets, in a file whose sample i starts with token i."""
    saved("order.bin", np.arange(samples + 1, dtype="<u2").tobytes())
    data = load("order.bin", seq_len=1, vocab=65536, **settings)
    return [inputs[0] for inputs, _ in data.samples]


def test_without_shuffle_the_data_wraps():
    assert order(5, first=3, count=9) == [3, 4, 0, 1, 2, 3, 4, 0, 1]


@pytest.mark.parametrize("samples", [1, 2, 3, 255, 256, 257, 1025, 5000])
def test_each_epoch_has_every_sample_once(samples):
    for epoch in np.reshape(order(samples, seed=7, count=3 * samples), (3, samples)):
        assert sorted(epoch) == list(range(samples))


def test_the_order_depends_on_seed_and_position_alone():
    run = order(2000, seed=1, count=4000)
    assert order(2000, seed=1, first=1990, count=20) == run[1990:2010]
    others = [range(2000), run[2000:], order(2000, seed=2), np.roll(run[:2000], 1)]
    assert np.abs(np.corrcoef([run[:2000], *others])[0, 1:]).max() < 0.1


def test_all_orders_of_four_samples_are_equally_likely():
    epochs = np.reshape(order(4, seed=0, count=4 * 4800), (-1, 4))
    counts = np.array([*collections.Counter(map(tuple, epochs)).values()])
    assert len(counts) == 24
    assert ((counts - 200) ** 2 / 200).sum() < 49.7  # chi-square, 23 degrees of freedom, p = 0.001
