"""Past each limit comes a short refusal that names it. `scripts/bench limits` measures their time and memory."""

import pytest
from past_limits import CASES
from support import cli


@pytest.mark.parametrize("title", CASES)
def test_past_a_limit_comes_a_short_refusal(tmp_path, title):
    mentions, make = CASES[title]
    message = cli(*make(tmp_path), status=2).stderr
    assert mentions in message and len(message) < 2500, message
    assert "is damaged" not in message or title == "nesting in a plan"
