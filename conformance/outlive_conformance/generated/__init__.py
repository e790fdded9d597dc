"""Programs from a grammar, run as jobs and in each framework, and judged by P2 and P8.

Hypothesis builds them from sequence, branch, parallel, try/except, retry, nested agent and pause.
Each runs as a job, as each framework's tools, as LangGraph nodes and tasks, and as workflows of ADK
and Agent Framework. No effect may be sent twice, what was sent must be one path of the program, and
a run in which only the order changed must complete.

```sh
make test-slow                    # a few programs, the same each time
make generated SEED=7 COUNT=500   # many more; a failing one is shrunk
```

Beside them, `conformance/tests/test_rules.py` states each rule of the kernel once, and runs it on
every adapter and both databases.
"""
