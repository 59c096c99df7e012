"""Checks the order of the calls that faulty_storage.c has logged, for a power cut at any moment.

A kill loses nothing that is in the page cache, so only the order shows a missing sync.
"""

from pathlib import PurePath
from typing import NamedTuple


class Change(NamedTuple):
    """What a power cut may undo until `holder`, a file or a folder, is synced."""

    time: int
    holder: str
    subject: str  # the file itself, or the entry of the folder
    kind: str


def is_within(path, folder):
    return path == folder or path.startswith(folder + "/")


def is_staged(path):
    return ".partial-" in path


def is_return(old, new, swaps):
    """A user's folder goes from the old output to the new, in place of one that holds its links."""
    return is_staged(parent(old)) and PurePath(old).name == PurePath(new).name and swaps


def is_data(path):
    return path.endswith((".safetensors", ".csz", "archive.h5"))


def parent(path):
    return path.rpartition("/")[0]


class Disk:
    """Follows the log of any number of runs and ranks, and asserts as it goes."""

    def __init__(self):
        self.unsynced = []
        self.files = set()
        self.writer, self.thread_began, self.sync_began = {}, {}, {}
        self.publications = self.entries = 0

    def follow(self, log):
        for time, line in enumerate(log.splitlines()):
            thread, _, call, path, other = line.split("\t")
            self.thread_began.setdefault(thread, time)
            if call in ["write", "reserve"]:
                self.unsynced.append(Change(time, path, path, "write"))
                self.writer[path] = thread
            elif call in ["mkdir", "link"] or (call == "create" and path not in self.files):
                self.unsynced.append(Change(time, parent(path), path, call))
                self.files.add(path)
            elif call == "sync-begins":
                self.sync_began[thread] = time
            elif call == "sync":
                self.forget(
                    lambda c, p=path, t=self.sync_began[thread]: c.holder == p and c.time < t
                )
            elif call == "remove":
                self.remove(time, path)
            elif call in ["rename", "swap"]:
                if not is_return(path, other, call == "swap"):
                    self.check_rename(thread, path, other)
                self.rename(time, path, other, swaps=call == "swap")
        return self

    def forget(self, is_settled):
        self.unsynced = [change for change in self.unsynced if not is_settled(change)]

    def require_synced(self, moment, matters):
        late = sorted({f"{c.kind} of {c.subject}" for c in self.unsynced if matters(c)})
        assert not late, f"not synced before {moment}: {', '.join(late)}"

    def remove(self, time, path):
        self.require_synced(f"removing {path}", lambda c: c.kind in ["publishing", "retiring"])
        self.forget(lambda change: change.holder == path)
        self.files.discard(path)
        self.unsynced.append(Change(time, parent(path), path, "removal"))

    def check_rename(self, thread, old, new):
        if is_staged(old) and not is_staged(new):
            self.publications += 1
            self.require_synced(f"publishing {new}", lambda change: is_within(change.holder, old))
        elif new.endswith(".pruned-step"):
            self.require_synced(f"pruning {old}", lambda change: change.kind == "publishing")
        elif old.endswith(".next") and self.writer.pop(old, None) == thread:
            # The thread that saves an entry starts once the entry is made, and the job goes on.
            self.entries += 1
            made = self.thread_began[thread]
            self.require_synced(
                "a journal entry",
                lambda c: (
                    is_within(c.holder, parent(old))
                    and (c.holder == old or (is_data(c.subject) and c.time < made))
                ),
            )

    def rename(self, time, old, new, swaps):
        def moved(path):
            if is_within(path, old):
                return new + path.removeprefix(old)
            return old + path.removeprefix(new) if swaps and is_within(path, new) else path

        self.unsynced = [
            change._replace(holder=moved(change.holder), subject=moved(change.subject))
            for change in self.unsynced
        ]
        self.files = set(map(moved, self.files))
        publishes, retires = is_staged(old) and not is_staged(new), new.endswith(".pruned-step")
        retires |= is_staged(new) and not is_staged(old)
        kind = "publishing" if publishes else "retiring" if retires else "renaming"
        kind = "retiring" if is_return(old, new, swaps) else kind
        self.unsynced.append(Change(time, parent(old if retires else new), new, kind))

    def check_success(self):
        """After exit 0 the output is on disk, with any folders that were made above it."""
        self.require_synced(
            "exit 0",
            lambda c: (
                c.kind == "publishing"
                or (c.kind == "mkdir" and not PurePath(c.subject).name.startswith("."))
            ),
        )
