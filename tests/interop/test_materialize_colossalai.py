"""`coloshard.materialize` and the real ColossalAI. The cases are in colossalai_models.py."""

from pathlib import Path

import pytest

from support.forked_ranks import assert_passed, in_folder, launch

CASES = [
    *(f"fills_a_lazy_model {it}" for it in ["llama", "gpt2", "bert"]),
    "a_mismatch_leaves_it_lazy",
    *(f"fills_gemini {it}" for it in ["llama", "gpt2"]),
    *(f"fills_gemini llama {it}" for it in ["gathered", "evaluated", "no_masters"]),
    *(f"fills_gemini llama {it}" for it in ["frozen", "pickled"]),
    "boosting_does_not_reload_the_pretrained_folder",
    "refuses_what_would_stay_stale",
]


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    with in_folder(tmp_path_factory.mktemp("ranks")):
        return launch(Path(__file__).with_name("colossalai_models.py"), {2: CASES}, "colossalai")


@pytest.mark.parametrize("case", CASES)
def test_on_every_rank(launched, case):
    assert_passed(launched, 2, case)
