"""The kernels against references in fp64."""

from stages import host


def main() -> None:
    with host.check("kernels"):
        host.on_ranks(1, "kernel_conformance", "cuda", "matmul" if host.REHEARSAL else "")
