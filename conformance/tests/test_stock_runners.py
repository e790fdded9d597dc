"""A framework's own runner inside a run: the replay is right, or an error says what to do.

Nothing records the replies of its model, which may answer otherwise when the run is continued.
"""

import itertools
import os
import signal
import sys

import pytest
import stock_runners
from desk import JOB, Desk, completed, failed, use
from google.adk.errors.already_exists_error import AlreadyExistsError
from stock_runners import ASYNC, SYNC

from outlive import Ledger, current_run
from outlive_adk import OutliveSessionService
from outlive_conformance import harnesses
from outlive_conformance.protocol import Envelope, Message

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("impatient"), pytest.mark.patience(0.1)]

PAY, MAIL, PAY_MORE = use("pay", what="5"), use("mail", what="Bea"), use("pay", what="9")
USUAL = {name: next(way for way in ASYNC if way.startswith(name)) for name in harnesses.KNOWN}

every_way = pytest.mark.parametrize("way", [*ASYNC, *SYNC])
every_framework = pytest.mark.parametrize("way", USUAL.values())
either_intent = pytest.mark.parametrize("intent", [False, True], ids=["placed", "intent"])


class Office:
    """A job, or a durable agent's tool, that calls a stock runner whose agent can pay and mail."""

    def __init__(self, ledger, way, *, host=JOB, intent=False, approval=False, model=None):
        self.desk, self.inner, self.sync = Desk(host, ledger), Desk(JOB, ledger), way in SYNC
        pay = self.desk.effect("pay", intent=intent, sync=self.sync, approval=approval)
        mail = self.desk.effect("mail", intent=intent, sync=self.sync)
        self.blueprint = self.inner.blueprint(pay, mail, name="cashier", model=model)
        self.call = stock_runners.runner(way, self.blueprint)

    def program(self, then=lambda answer: answer, *, in_step=False):
        def body() -> str:
            return then(current_run().step("call", self.call, "Do") if in_step else self.call("Do"))

        async def abody() -> str:
            step = current_run().step.aio
            return then(await (step("call", self.call, "Do") if in_step else self.call("Do")))

        return self.desk.running(body if self.sync else abody)

    def start(self, program, *rounds):
        self.inner.script("Do", *rounds)
        return self.desk.start(program)

    def go_on(self, program, run, *rounds):
        """Continue the run, with a model that now makes these calls."""
        self.inner.script("Do", *rounds)
        is_waiting = run.status == "waiting"
        return self.desk.agree(program, run) if is_waiting else self.desk.resume(program)

    @property
    def sent(self):
        return sorted(self.desk.sent)


def pause(answer):
    current_run().ask("Go on?")
    return answer


def fail_at_first(answer):
    if current_run().attempt == 1:
        raise ConnectionError("The archive is down.")
    return answer


def advises(text):
    return all(part in text for part in ("own runner", "durable(...)", "current_run().step"))


def refused(run):
    assert advises(failed(run, "diverged").error), run.error


# The model makes the same calls, under other ids


@every_way
@either_intent
def test_an_approval_pauses_the_job_and_parallel_calls_may_swap(ledger, way, intent):
    office = Office(ledger, way, intent=intent, approval=True)
    run = office.start(job := office.program(), [PAY, MAIL])
    assert (run.status, run.reason, len(office.inner.requests)) == ("waiting", "approval", 1)
    text = completed(office.go_on(job, run, [MAIL, PAY])).text
    assert "receipt for pay" in text and "receipt for mail" in text
    assert office.sent == ["mail Bea", "pay 5"]


@every_way
@pytest.mark.parametrize("in_step", [False, True], ids=["bare", "step"])
def test_a_model_that_fails_after_an_effect_costs_no_second_one(ledger, way, in_step):
    office = Office(ledger, way)
    office.inner.outages[1] = ConnectionError("429")
    run = failed(office.start(job := office.program(in_step=in_step), PAY))
    assert not advises(run.error)
    assert "receipt for pay" in completed(office.go_on(job, run, PAY)).text
    assert office.sent == ["pay 5"]


# The model makes other calls


@every_way
@either_intent
def test_other_arguments_are_refused_with_advice_until_the_model_relents(ledger, way, intent):
    office = Office(ledger, way, intent=intent)
    run = office.start(job := office.program(pause), PAY)
    refused(run := office.go_on(job, run, PAY_MORE))
    assert "receipt for pay" in completed(office.go_on(job, run, PAY)).text
    assert office.sent == ["pay 5"]


@every_framework
@pytest.mark.parametrize("then", [pause, fail_at_first])
@pytest.mark.parametrize("rounds", [[MAIL], []], ids=["another-tool", "no-call"])
def test_another_tool_or_none_is_refused_with_advice(ledger, way, then, rounds):
    office = Office(ledger, way)
    run = office.start(job := office.program(then), PAY)
    refused(office.go_on(job, run, *rounds))
    assert office.sent == ["pay 5"]


@every_framework
def test_an_approved_call_that_the_model_drops_is_refused_with_advice(ledger, way):
    office = Office(ledger, way, approval=True)
    run = office.start(job := office.program(), PAY)
    refused(office.go_on(job, run))
    assert office.sent == []


@every_framework
def test_a_step_that_had_not_ended_is_refused_with_advice(ledger, way):
    office = Office(ledger, way)
    office.inner.outages[1] = ConnectionError("429")
    run = failed(office.start(job := office.program(in_step=True), PAY))
    refused(office.go_on(job, run, PAY_MORE))
    assert office.sent == ["pay 5"]


@pytest.mark.parametrize(("host", "guest"), list(itertools.permutations(USUAL, 2)))
def test_in_a_tool_of_another_framework(ledger, host, guest):
    office = Office(ledger, USUAL[guest], host=host, approval=True)
    run = office.start(agent := office.program(pause), PAY)
    assert (run.status, run.reason) == ("waiting", "approval")
    run = office.go_on(agent, run, PAY)
    assert (run.status, run.reason) == ("waiting", "question")
    refused(run := office.go_on(agent, run, PAY_MORE))
    assert "receipt for pay" in completed(office.go_on(agent, run, PAY)).text
    assert office.sent == ["pay 5"]


@every_framework
@either_intent
@pytest.mark.parametrize("moment", ["in the effect", "after it"])
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_after_a_kill(ledger, url, way, intent, moment):
    class Fatal(list):
        def append(self, _):
            os.kill(os.getpid(), signal.SIGKILL)

    if (child := os.fork()) == 0:
        try:
            doomed = Office(Ledger(url, lease=1), way, intent=intent)
            if moment == "in the effect":
                doomed.desk.sent = Fatal()
            doomed.start(doomed.program(Fatal().append), PAY)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    office = Office(ledger, way, intent=intent)
    refused(run := office.go_on(job := office.program(), ledger.runs.get("r1"), PAY_MORE))
    run = office.go_on(job, run, PAY)
    if moment == "in the effect":
        assert (run.status, run.reason) == ("waiting", "unknown")
    else:
        assert "receipt for pay" in completed(run).text
    assert office.sent == []


# The job acts on the answer


def rewording(*answers):
    left = iter(answers)

    async def model(_):
        return Message("model", next(left))

    return model


@every_framework
@pytest.mark.parametrize("in_step", [False, True], ids=["bare", "step"])
def test_a_branch_on_the_answer_needs_a_step(ledger, way, in_step):
    office = Office(ledger, way, model=rewording("air", "road"))
    ship = {name: office.desk.effect(name, sync=True) for name in ("air", "road")}
    run = office.start(job := office.program(lambda by: pause(ship[by]()), in_step=in_step))
    run = office.go_on(job, run)
    if in_step:
        assert completed(run).text == "receipt for air"
    else:
        refused(run)
    assert office.sent == ["air"]


def test_a_process_without_a_framework_hears_of_no_runner(ledger, monkeypatch):
    for name in ("google.adk", "agents", "langchain_core", "agent_framework", "pydantic_ai"):
        monkeypatch.delitem(sys.modules, name)
    desk = Desk(JOB, ledger)
    pay = desk.effect("pay", sync=True)
    job = desk.running(lambda: pause(pay(str(current_run().attempt))))
    assert "runner" not in failed(desk.agree(job, desk.start(job)), "diverged").error


# A person is shown what the model said


@every_framework
@pytest.mark.parametrize("shown_by", ["question", "approval", "approval with an intent"])
def test_asking_again_about_a_new_answer_is_logged_with_advice(ledger, way, shown_by, caplog):
    office = Office(ledger, way, model=rewording("Dear Bea", "Hello Bea", "Hello Bea"))
    intent = "letter:1" if "intent" in shown_by else False
    post = office.desk.effect("post", sync=True, intent=intent, approval=shown_by != "question")

    def send(draft):
        if shown_by == "question":
            current_run().ask(draft)
        return post(draft)

    def warnings():
        return [record.getMessage() for record in caplog.records if record.name == "outlive"]

    run = office.start(job := office.program(send))
    assert warnings() == []
    run = office.go_on(job, run)
    assert "Hello Bea" in str(run.waits[0].payload)
    completed(office.go_on(job, run))
    assert office.sent == ["post Hello Bea"]
    [warning] = warnings()
    assert advises(warning) and "Bea" not in warning


@pytest.mark.parametrize("shown_by", ["question", "approval", "approval with an intent"])
def test_a_run_that_would_ask_anew_for_ever_is_stopped_with_advice(ledger, shown_by):
    desk = Desk(JOB, ledger)
    intent = (lambda: "letter:1") if "intent" in shown_by else None
    post = ledger.effect(intent=intent, approval=True)(desk.sender("post", sync=True))
    show = (lambda draft: current_run().ask(draft)) if shown_by == "question" else post
    run = desk.start(job := desk.running(lambda: show(f"Draft {current_run().attempt}")))
    for _ in range(4):
        run = desk.agree(job, run)
    assert "something else on every replay" in failed(run, "diverged").error
    assert desk.sent == ledger.waits.list(status="open") == []


# The runner keeps its history in the ledger


def on_the_ledger(office, framework):
    """Its model refuses a call that has no result, as providers do."""

    async def model(shown):
        answered = {message.answers for message in shown}
        if any(call.id not in answered for message in shown for call in message.calls):
            raise ValueError("400: a tool call has no result")
        return await office.inner.reply(shown)

    harness = harnesses.load(framework)
    blueprint = office.inner.blueprint(*office.blueprint.tools, name="cashier", model=model)
    native = harness.stock(blueprint, harness.durable(blueprint, office.desk.ledger))

    async def call(text):
        return (await native.send(Envelope(text, "own", "ann", f"i{current_run().attempt}"))).text

    office.call = call


@pytest.mark.parametrize("framework", USUAL)
def test_a_model_that_sees_its_work_in_the_history_is_refused_with_advice(ledger, framework):
    on_the_ledger(office := Office(ledger, USUAL[framework]), framework)
    run = office.start(job := office.program(pause), PAY)
    refused(office.go_on(job, run))
    assert office.sent == ["pay 5"]


@pytest.mark.parametrize("framework", USUAL)
def test_a_step_that_has_ended_leaves_the_history_alone(ledger, framework):
    on_the_ledger(office := Office(ledger, USUAL[framework]), framework)
    run = office.start(job := office.program(pause, in_step=True), PAY)
    assert "receipt for pay" in completed(office.go_on(job, run)).text
    assert (office.sent, len(office.inner.requests)) == (["pay 5"], 2)


@pytest.mark.parametrize("framework", USUAL)
def test_a_call_that_a_pause_left_open_in_the_history(ledger, framework):
    on_the_ledger(office := Office(ledger, USUAL[framework], approval=True), framework)
    run = office.start(job := office.program(), PAY)
    run = office.go_on(job, run, PAY)
    if framework == "langgraph":  # the others do not store the call, or do not show it
        assert failed(run).error.startswith("ValueError: 400") and advises(run.error)
        assert office.sent == []
    else:
        assert "receipt for pay" in completed(run).text
        assert office.sent == ["pay 5"]


def test_a_session_that_an_earlier_attempt_made_fails_the_job_with_advice(ledger):
    async def body():
        sessions = OutliveSessionService(ledger)
        await sessions.create_session(app_name="shop", user_id="ann", session_id="own")
        return pause("done")

    desk = Desk(JOB, ledger)
    run = desk.start(job := desk.running(body))
    assert advises(failed(desk.agree(job, run)).error)
    with pytest.raises(AlreadyExistsError) as raised:
        job.resume_sync("r1")
    assert advises(raised.value.__notes__[-1])


def test_an_error_of_the_jobs_own_code_gets_no_advice(ledger):
    def body():
        if current_run().attempt > 1:
            raise ConnectionError("down")
        return pause("done")

    desk = Desk(JOB, ledger)
    job = desk.running(body)
    assert failed(desk.agree(job, desk.start(job))).error == "ConnectionError: down"
