"""A scripted model, and a world outside the process that a test kills."""

import asyncio
import json
import os
import signal
import uuid
from typing import Any

import pytest
from forking import until_killed
from google.adk.agents import LlmAgent
from google.adk.models import BaseLlm, LlmResponse
from google.genai import types

from outlive import Applied, NotApplied, current_effect
from outlive_adk import OutliveSessionService


class Scripted(BaseLlm):
    """Gives the step that follows the results which it has had since the last plain message."""

    world: Any
    steps: list[Any]

    async def generate_content_async(self, llm_request, stream=False):
        heard = []
        for content in llm_request.contents:
            if "being continued" in (content.parts[0].text or ""):
                continue  # the plan's briefing
            results = [p.function_response.response for p in content.parts if p.function_response]
            heard = [*heard, results] if results else [] if content.role == "user" else heard
        self.world.requests.append(llm_request)
        self.world.point(f"model {self.model} {len(heard)}")
        step = self.steps[len(heard)]
        step = step(heard) if callable(step) else step
        if isinstance(step, str):
            if stream:
                yield LlmResponse(content=types.ModelContent(step[:1]), partial=True)
            parts = [types.Part(text=step)]
        else:
            calls = step if isinstance(step, list) else [step]
            parts = [
                types.Part(
                    function_call=types.FunctionCall(
                        id=self.world.call_id or uuid.uuid4().hex, name=name, args=args
                    )
                )
                for name, args in calls
            ]
        self.world.note("reply", self.model)
        usage = types.GenerateContentResponseUsageMetadata(
            prompt_token_count=10, candidates_token_count=2
        )
        yield LlmResponse(content=types.Content(role="model", parts=parts), usage_metadata=usage)


class World:
    """Keeps its log in a file, so that it counts what a killed process did."""

    def __init__(self, path):
        self.path = path
        self.fatal = None
        self.call_id = None
        self.reset()

    def reset(self):
        self.path.write_text("")
        self.passed, self.requests = [], []

    def note(self, kind, what):
        with self.path.open("a") as log:
            log.write(json.dumps([kind, what]) + "\n")

    def noted(self, kind):
        entries = map(json.loads, self.path.read_text().splitlines())
        return [what for found, what in entries if found == kind]

    def point(self, name):
        self.passed.append(name)
        if self.fatal in (name, len(self.passed)):
            os.kill(os.getpid(), signal.SIGKILL)

    def kill(self, at, work):
        """Do `work` in a child, which dies at the point with this name or number."""

        def doomed():
            signal.alarm(60)
            self.fatal, self.passed = at, []
            asyncio.run(work())

        until_killed(doomed)

    def agent(self, name, *steps, **fields):
        return LlmAgent(name=name, model=Scripted(model=name, world=self, steps=steps), **fields)

    def pay(self, ledger, *, reconciles=True, **policy):
        """An effect without an intent, so that only its place keeps it from being repeated."""

        def reconcile(effect):
            sent = effect.key in self.noted("key")
            return Applied({"paid": effect.args["order"]}) if sent else NotApplied()

        @ledger.effect(reconcile=reconcile if reconciles else None, settle_after=0, **policy)
        async def pay(order: str) -> dict:
            """Pay an order."""
            self.note("paid", order)
            self.note("key", current_effect().key)
            self.point("paid")
            return {"paid": order}

        return pay

    @staticmethod
    def session(ledger, app, thread="t", user="user"):
        service = OutliveSessionService(ledger)
        return asyncio.run(service.get_session(app_name=app, user_id=user, session_id=thread))

    @staticmethod
    def said(events):
        """Each part of a transcript, without ids."""
        found = []
        for event in events:
            for part in event.content.parts if event.content else ():
                call, result = part.function_call, part.function_response
                what = (call and (call.name, call.args)) or (result and result.response)
                found.append((event.author, what or part.text))
        return found


@pytest.fixture
def world(tmp_path):
    return World(tmp_path / "world.log")
