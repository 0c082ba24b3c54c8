"""Release 1's answers still hold, but for those that were corrected."""

import json
from pathlib import Path

import pytest

from tests.answers.questions import answer, questions

RECORDED = json.loads(Path(__file__).with_name("release_1.json").read_text())
# Means of KV use are sampled by stretch, and the prefix-aware router now cuts fewer of those.
MEANS = json.loads(Path(__file__).with_name("release_1_means.json").read_text())
# SGLang is now held to its own recordings instead.
UNCORRECTED = [question for question in questions() if question[0] != "sglang"]


@pytest.mark.parametrize("question", UNCORRECTED, ids=" ".join)
def test_the_answer_is_unchanged(question, tmp_path):
    recorded, means = RECORDED[" ".join(question)], MEANS.get(" ".join(question))
    found = answer(tmp_path, *question, plain=["memory"] if means else [])
    if means:
        recorded = recorded | {"memory": pytest.approx(means, abs=0.0005)}
    if question[2] == "two-pools":  # means are sampled by stretch, and the pools now cut those
        found.pop("memory", None)
        recorded = {name: digest for name, digest in recorded.items() if name != "memory"}
    assert found == recorded
