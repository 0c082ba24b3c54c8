"""Release 1's answers still hold, but for those that were corrected."""

import json
from pathlib import Path

import pytest

from tests.answers.questions import answer, questions

RECORDED = json.loads(Path(__file__).with_name("release_1.json").read_text())
# SGLang is now held to its own recordings instead.
UNCORRECTED = [question for question in questions() if question[0] != "sglang"]


@pytest.mark.parametrize("question", UNCORRECTED, ids=" ".join)
def test_the_answer_is_unchanged(question, tmp_path):
    found, recorded = answer(tmp_path, *question), RECORDED[" ".join(question)]
    if question[2] == "two-pools":  # means are sampled by stretch, and the pools now cut those
        found.pop("memory", None)
        recorded = {name: digest for name, digest in recorded.items() if name != "memory"}
    assert found == recorded
