"""The linter of the tree finds each fault that it is there for."""

import subprocess
import sys
from pathlib import Path

import pytest

LINTER = Path(__file__).parents[1] / "lint_layers.py"
SOUND = {
    "libshard/include/coloshard.h": "typedef struct {\n    bool overwrite;\n} cs_options;\n",
    "libshard/layout/low.h": "typedef int cs_low;\n",
    "libshard/plan/high.h": '#include "layout/low.h"\n',
    "libshard/plan/high.c": "int cs_high(void) {\n}\n",
    "libshard/train/train.h": "",
    "tools/program/main.c": '#include "coloshard.h"\n{"--overwrite", 0}\n',
}
FAULTS = [
    ("libshard/base/low.c", '#include "layout/low.h"\n', "uses a later one"),
    ("libshard/layout/low.c", '#include "plan/high.h"\n', "depend on each other"),
    ("libshard/layout/low.c", "static int x = cs_high();\n", "depend on each other"),
    ("formats/reader.c", '#include "train/train.h"\n', "depends on the trainer"),
    ("tools/program/more.c", '#include "plan/high.h"\n', "internal header"),
    ("libshard/plan/more.h", "typedef char cs_low;\n", "two types are named cs_low"),
    ("libshard/plan/more.c", 'f("pass --overwrite to replace it");\n', "--overwrite"),
    ("libshard/plan/more.c", 'f("pass {force} to replace it");\n', "{force}"),
]


def lint(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    return subprocess.run(
        [sys.executable, LINTER, "."], capture_output=True, text=True, check=False
    )


@pytest.mark.parametrize(("name", "text", "finding"), FAULTS)
def test_a_planted_fault_is_found(name, text, finding):
    sound = lint(SOUND)
    assert (sound.returncode, sound.stderr) == (0, "")
    faulty = lint({name: text})
    assert faulty.returncode == 1
    assert finding in faulty.stderr
