"""`coloshard doctor` finds nothing wrong. Its report, in the log, describes the host."""

from stages import host


def main() -> None:
    with host.check("coloshard doctor"):
        host.on_ranks(1, "coloshard", "doctor")
