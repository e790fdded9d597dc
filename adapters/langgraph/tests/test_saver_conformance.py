"""LangGraph's own suite for checkpoint savers."""

from langgraph.checkpoint.conformance import checkpointer_test, validate

from outlive_langgraph import OutliveSaver


async def test_all_81_conformance_tests_of_all_8_capabilities_pass(ledger):
    @checkpointer_test(name="OutliveSaver")
    async def saver():
        yield OutliveSaver(ledger)

    results = (await validate(saver)).results.values()

    assert [failure for result in results for failure in result.failures] == []
    assert [result.passed for result in results] == [True] * 8
    assert sum(result.tests_passed for result in results) == 81
