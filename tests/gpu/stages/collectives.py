"""The collectives against references in fp64, and as `coloshard doctor` checks them."""

from stages import host


def main() -> None:
    for ranks in [1, 2] if host.REHEARSAL else [1, 2, 4]:
        with host.check(f"{ranks} rank(s)"):
            host.on_ranks(ranks, "collective_conformance", "cuda")
    with host.check("coloshard doctor on 2 ranks"):
        host.on_ranks(2, "coloshard", "doctor")
