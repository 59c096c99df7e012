"""`coloshard.initialize` on one CPU rank and on three. The cases are in initialized_models.py."""

from pathlib import Path

import pytest

from support.forked_ranks import assert_passed, each_case, in_folder, launch

MODELS = [
    *["albert", "bert", "gpt2", "opt", "t5", "llama", "composite", "vit"],
    *["resnet", "resnet_without_zeros", "torchvision_resnet", "nfnet", "nfnet_with_skipinit"],
]
CASES = {
    1: [
        *(f"as_if_eager {it}" for it in MODELS),
        *(f"resetting_is_not_the_same {it}" for it in ["gpt2", "t5", "resnet", "nfnet"]),
    ],
    3: [
        *(f"as_on_one_rank fsdp2 {it}" for it in MODELS),
        "as_on_one_rank tp llama",
        "changed_before_it_was_sharded",
        "changed_after_it_was_sharded",
        "different_seeds",
        "peak_memory",
        "under_zero3 gpt2",
    ],
}


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    with in_folder(tmp_path_factory.mktemp("ranks")):
        return launch(Path(__file__).with_name("initialized_models.py"), CASES, "timm")


@each_case(CASES)
def test_on_every_rank(launched, ranks, case):
    assert_passed(launched, ranks, case)
