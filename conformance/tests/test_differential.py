"""P9: each program ends on `durable` as on its framework's own runner, however it is disturbed."""

import contextlib
import gc
import uuid

import pytest
from sqlalchemy import make_url

from outlive_conformance import postgres
from outlive_conformance.databases import Files, Schemas
from outlive_conformance.differential.cases import BrokenProgram, compare
from outlive_conformance.differential.openai_agents import agents, tools
from outlive_conformance.differential.openai_agents.driver import Driver
from outlive_conformance.differential.program import FRAMEWORKS, load, program

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning"),
]

LOADED = {framework: load(framework) for framework in FRAMEWORKS}
PROGRAMS = [(framework, name) for framework in FRAMEWORKS for name in LOADED[framework][1]]


@pytest.fixture(scope="module", autouse=True)
def short_collections():
    """The frameworks' modules would be most of every collection."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return Files(tmp_path_factory.mktemp("differential"))


@pytest.fixture(scope="module")
def schemas(postgres_server):
    with (
        postgres.scratch_database(postgres_server) as url,
        contextlib.closing(Schemas(make_url(url))) as schemas,
    ):
        yield schemas


@pytest.fixture(params=["sqlite", "postgres"])
def sites(request):
    return request.getfixturevalue("files" if request.param == "sqlite" else "schemas")


# On PostgreSQL every kill waits for a lease, so it gets a third. The command runs them all.
@pytest.mark.parametrize(
    ("sites", "framework", "name"),
    [*(("sqlite", *one) for one in PROGRAMS), *(("postgres", *one) for one in PROGRAMS[::3])],
    indirect=["sites"],
)
def test_a_program_ends_as_on_the_stock_runner(framework, name, sites):
    driver, programs = LOADED[framework]
    results = list(compare(driver, programs[name], sites))
    if differing := [str(result) for result in results if result.differences]:
        heading = f"{len(differing)} of {len(results)} cases differ:"
        pytest.fail("\n".join([heading, *differing]), pytrace=False)
    assert any(result.disturbance.kind == "killed" for result in results)


@program()
def one_payment(w):
    return agents.payer(w)


def found(driver, program, sites, only="*"):
    results = compare(driver, program, sites, only)
    return {str(result.disturbance): dict(result.differences) for result in results}


def test_a_program_is_disturbed_at_each_point_in_each_way_that_interrupts_it(files):
    # The SDK tells the model of a tool's error, so a failure after the payment is no case.
    assert found(Driver(), one_payment, files) == {
        case: {}
        for case in [
            "undisturbed",
            "approval:pay",
            "paused:after-pay",
            "failed:model-desk",
            "failed:model-desk:2",
            "killed:model-desk",
            "killed:before-pay",
            "killed:inside-pay",
            "killed:after-pay",
            "killed:model-desk:2",
        ]
    }


def test_an_adapter_that_starts_over_is_caught_at_its_second_payment(sites):
    class StartsOver(Driver):
        def durable(self, built, ledger, **settings):
            agent = super().durable(built, ledger, **settings)
            run = agent.run
            agent.run = lambda input, **to: run(input, **to | {"run_id": uuid.uuid4().hex})
            return agent

    @program()
    def pays_unless_told_of_a_payment(w):
        def step(request):
            return "Paid." if "paid" in request.rpartition('"Go"')[2] else agents.paying("a")

        return agents.agent(w, "desk", step, tools=agents.payer(w).tools)

    assert found(StartsOver(), pays_unless_told_of_a_payment, sites, "undisturbed") == {
        "undisturbed": {}
    }
    for case in ("killed:model-desk:2", "failed:model-desk:2"):
        differences = found(StartsOver(), pays_unless_told_of_a_payment, sites, case)[case]
        assert differences["effects"].startswith("1 on stock and 2 on durable of pay")
        assert {"requests", "history", "usage"} <= differences.keys()


def test_an_adapter_that_loses_state_is_caught_with_the_point_and_the_first_difference(
    files, monkeypatch
):
    monkeypatch.setattr("outlive.kernel.context.make", lambda context, change: None)

    class Forgets(Driver):
        def durable(self, built, ledger, **settings):
            built.keep = ("price",)
            return super().durable(built, ledger, **settings)

    case = "killed:model-desk:3"
    (result,) = compare(Forgets(), tools.context_and_dynamic_instructions, files, case)
    heading, *lines = str(result).splitlines()
    assert heading == f"context-and-dynamic-instructions {case}"
    assert '    state: at .Cart.paid[0], stock has "a" and durable has nothing' in lines


def test_only_a_hook_that_was_in_flight_may_run_again(files):
    @program()
    def heedless(w):
        w.note("hook", "built")  # on every attempt, replaying or not
        return agents.payer(w)

    cases = found(Driver(), heedless, files, "killed:model-desk*")
    assert cases == {
        "killed:model-desk": {},
        "killed:model-desk:2": {"hooks": "1 on stock and 2 on durable of built"},
    }


def test_a_call_that_had_returned_may_not_be_made_again(files):
    @program()
    def prepares_each_time(w):
        @w.watched
        def prepare():
            pass

        prepare()
        return agents.payer(w)

    case = "killed:model-desk"
    assert found(Driver(), prepares_each_time, files, case) == {
        case: {"calls": "1 on stock and 2 on durable of prepare {}"}
    }


def test_a_program_that_fails_on_stock_is_refused_and_not_found_equal(files):
    @program()
    def broken(w):
        return agents.agent(w, "desk", agents.call("no_such_tool"))

    with pytest.raises(BrokenProgram, match="ModelBehaviorError"):
        list(compare(Driver(), broken, files))
