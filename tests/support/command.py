"""Runs the built programs as a user would."""

import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

BUILD = Path(os.environ.get("COLOSHARD_BUILD", Path(__file__).parents[2] / "build")).resolve()
COLOSHARD = BUILD / "bin" / "coloshard"
COLOTRAIN = BUILD / "bin" / "colotrain"
SANITIZED = os.environ.get("COLOSHARD_SANITIZED") == "1"

CHECK_FAILED, WRONG_USAGE, COULD_NOT = 1, 2, 3
HANG_SECONDS = 300

# An `under` that prints the command's use of resources in place of its result.
MEASURED = [sys.executable, "-I", "-S", Path(__file__).with_name("measure.py")]


# The programs refuse a second value for each of these.
PATH_OPTIONS = {"--model", "--data", "--eval-data", "--out", "--resume", "--offload-dir"}


def command_line(*args, program=COLOSHARD):
    """Splits strings at spaces, so that a test reads like a shell line. A Path stays whole. One of
    PATH_OPTIONS takes the place of an earlier one, so that a test can vary a shared job."""
    words = [str(program)]
    for arg in args:
        for word in arg.split() if isinstance(arg, str) else [str(arg)]:
            if word in PATH_OPTIONS and word in words:
                del words[words.index(word) : words.index(word) + 2]
            words.append(word)
    return words


def attempt(*args, under=(), env=None, program=COLOSHARD):
    """Runs the program, as the last arguments of the command `under` if there is one."""
    return subprocess.run(
        [*map(str, under), *command_line(*args, program=program)],
        env={**os.environ, **(env or {})},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=HANG_SECONDS,
        check=False,
    )


def run(*args, code=0, **options):
    result = attempt(*args, **options)
    assert result.returncode == code, f"{' '.join(result.args)}\n{result.stdout}{result.stderr}"
    return result


def strict_json(text):
    def not_json(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=not_json)


def report(*args, **options):
    """The command's --json result, which has to be strict JSON and all that stdout holds."""
    return strict_json(run(*args, "--json", **options).stdout)


def train(*args, **options):
    """Like `run`, for colotrain, which starts its own ranks unless `under` is a launcher."""
    return run(*args, program=COLOTRAIN, **options)


def metrics(folder, name="metrics.jsonl"):
    """The lines of a run's metrics.jsonl, or of its eval.jsonl."""
    return [strict_json(line) for line in (Path(folder) / name).read_text().splitlines()]


def listed(*args):
    """The tensors that `inspect` or `plan` lists, by name."""
    return {tensor["name"]: tensor for tensor in report(*args)["tensors"]}


def snapshot(folder="."):
    """Everything below `folder`, hidden files included, in a form to compare."""

    def content(path):
        if path.is_symlink():
            return f"link to {os.readlink(path)}"
        return hashlib.sha1(path.read_bytes()).hexdigest() if path.is_file() else "folder"

    return {str(path.relative_to(folder)): content(path) for path in Path(folder).rglob("*")}


def saved_state(step):
    """A step's snapshot without the record of its run, which differs between any two runs. Of
    the ranks' records, which hold the manifest's checksum, only the names stay."""
    manifest = json.loads(Path(step, "coloshard.json").read_text())
    del manifest["train"]["run"]
    records = {path.name: "record" for path in Path(step).glob("rank-*.json")}
    return snapshot(step) | records | {"coloshard.json": manifest}


def assert_mentions(text, *words):
    """Each word occurs in `text`, in any case. "a|b" accepts either."""
    for word in words:
        assert any(option in text.lower() for option in word.lower().split("|")), (word, text)


def refused(*args, code, saying=(), **options):
    """The command fails with `code`, explains itself on stderr, and changes nothing here."""
    before = snapshot()
    result = run(*args, code=code, **options)
    assert result.stderr.strip()
    assert_mentions(result.stderr, *saying)
    assert snapshot() == before
    return result


def problems(*args):
    """What a failing `verify` reports."""
    verdict = report("verify", *args, code=CHECK_FAILED)
    assert verdict["ok"] is False
    assert verdict["problems"]
    return verdict["problems"]


def assert_verifies(*args):
    verdict = report("verify", *args)
    assert (verdict["ok"], verdict["problems"]) == (True, [])


def shell(prelude):
    """An `under` that runs some shell commands first."""
    return ["sh", "-c", f'{prelude}; exec "$@"', "sh"]


def mpirun(ranks):
    """An `under` that starts that many ranks, however few cores there are."""
    options = "--allow-run-as-root --oversubscribe --bind-to none --mca mpi_yield_when_idle 1"
    return ["mpirun", *options.split(), "-np", ranks]
