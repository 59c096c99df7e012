"""`coloshard doctor` finds nothing wrong. Its report, in the log, describes the host."""

import os

from stages import host


def main() -> None:
    os.environ["HARNESS_GPUS"] = "2"  # in a rehearsal, eight would take minutes to time their links
    with host.check("coloshard doctor"):
        host.on_ranks(1, "coloshard", "doctor")
