"""Release 1's answers still hold, but for those that were corrected."""

import json
from pathlib import Path

import pytest

from tests.answers.questions import answer, questions

RECORDED = json.loads(Path(__file__).with_name("release_1.json").read_text())


@pytest.mark.parametrize("question", list(questions()), ids=" ".join)
def test_the_answer_is_unchanged(question, tmp_path):
    assert answer(tmp_path, *question) == RECORDED[" ".join(question)]
