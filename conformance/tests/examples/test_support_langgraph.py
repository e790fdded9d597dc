import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[3] / "docs/examples/support_langgraph.py"


def test_the_support_agent_refunds_once_after_approval_and_leaves_nothing_behind(tmp_path):
    done = subprocess.run([sys.executable, EXAMPLE], cwd=tmp_path, capture_output=True, text=True)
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
