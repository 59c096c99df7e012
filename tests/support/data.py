"""Runs data_probe, which shows a data file as the trainer gets it."""

import collections
import subprocess
from typing import NamedTuple

from support.command import BUILD, HANG_SECONDS, assert_mentions

DAMAGED, INVALID, UNSUPPORTED, REFUSED, SYSTEM, CANCELLED = 1, 2, 3, 4, 5, 7
NO_TARGET, IGNORED = -1, -100
SEQ_LEN, VOCAB = 8, 1000  # the probe's defaults


class Data(NamedTuple):
    count: int
    fingerprint: str
    samples: list
    notes: list
    progress: list
    positions: list  # of each sample's tokens, without its padding

    def records(self):
        """As (ids, labels) in transformers' sense, in order."""
        found = []
        for (inputs, targets), positions in zip(self.samples, self.positions, strict=True):
            starts = [at for at, position in enumerate(positions) if position == 0]
            for start, end in zip(starts, [*starts[1:], len(positions)], strict=True):
                assert positions[start:end] == list(range(end - start))
                ids, labels = inputs[start:end], [NO_TARGET, *targets[start:end]]
                if labels[-1] == NO_TARGET:
                    labels.pop()
                else:  # the sample's last token is only a target
                    assert end == len(inputs)
                    ids.append(labels[-1])
                found.append((ids, [IGNORED if it == NO_TARGET else it for it in labels]))
        return found


def probe_line(path, model="no-model", scratch=".", **settings):
    words = [f"{name}={int(value)}" for name, value in settings.items()]
    return [BUILD / "bin" / "data_probe", path, model, scratch, *words]


def attempt(path, *args, under=(), **settings):
    return subprocess.run(
        [*under, *probe_line(path, *args, **settings)],
        capture_output=True,
        text=True,
        timeout=HANG_SECONDS,
        check=False,
    )


def load(path, *args, **settings):
    result = attempt(path, *args, **settings)
    assert result.returncode == 0, result.stderr
    events = collections.defaultdict(list)
    for line in result.stdout.splitlines():
        name, rest = line.split(" ", 1)
        is_ids = name in ("inputs", "targets", "positions")
        events[name].append([*map(int, rest.split())] if is_ids else rest)
    samples = list(zip(events["inputs"], events["targets"], strict=True))
    count, fingerprint = int(events["samples"][0]), events["fingerprint"][0]
    return Data(
        count, fingerprint, samples, events["note"], events["progress"], events["positions"]
    )


def refused(path, *args, status, saying, **settings):
    result = attempt(path, *args, **settings)
    assert result.returncode == status, result.stderr
    assert_mentions(result.stderr, str(path), *saying)


def windows(ids, seq_len=SEQ_LEN):
    """The samples of a stream of tokens, as (inputs, targets)."""
    ids = [int(token) for token in ids]
    starts = range(0, len(ids) - seq_len, seq_len)
    return [(ids[at : at + seq_len], ids[at + 1 : at + seq_len + 1]) for at in starts]
