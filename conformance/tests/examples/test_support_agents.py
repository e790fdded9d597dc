import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[3] / "docs" / "examples"


@pytest.mark.parametrize(
    "framework", ["adk", "openai_agents", "langgraph", "agent_framework", "pydantic_ai"]
)
def test_the_support_agent_refunds_once_and_leaves_nothing_behind(framework, tmp_path):
    example = EXAMPLES / f"support_{framework}.py"
    done = subprocess.run([sys.executable, example], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines() == [
        "run: waiting",
        "bob approves: refund {'order_id': '17', 'cents': 2500}",
        "bank: refunded 2500 cents for order 17",
        "agent: Order 17 is refunded.",
        "agent, asked again: Order 17 is refunded.",
        "agent: By email, as you asked.",
        "remembered: Prefers contact by email",
    ]
    assert list(tmp_path.iterdir()) == []
