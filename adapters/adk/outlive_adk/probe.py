"""The trial run that an untested release of ADK has to pass."""

from collections.abc import AsyncGenerator, Callable
from typing import Any

from google.adk.agents import Context, LlmAgent
from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.adk.plugins import PluginManager
from google.adk.workflow import FunctionNode, Workflow
from google.genai import types

from outlive import Durable, EffectPolicy
from outlive.adapter import Probe
from outlive_adk import seams


def program(probe: Probe, durable: Callable[..., Durable]) -> Durable:
    probe.streamed = True
    asked = probe.mark("LlmAgent.canonical_model_async")
    paid = probe.mark("LlmRequest.tools_dict", guarded=True)
    wrapped = {name: probe.mark(name) for _, name, _ in seams.WRAPPED}

    class Scripted(BaseLlm):
        async def generate_content_async(
            self, llm_request: LlmRequest, stream: bool = False
        ) -> AsyncGenerator[LlmResponse, None]:
            parts = (part for content in llm_request.contents for part in content.parts or ())
            results = sum(part.function_response is not None for part in parts)
            if not results:
                asked()
            calls = [types.Part.from_function_call(name=n, args={}) for n in ("pay", "pause")]
            reply = types.ModelContent([*calls, types.Part(text="Done.")][results])
            free = types.GenerateContentResponseUsageMetadata(
                prompt_token_count=0, candidates_token_count=0
            )
            yield LlmResponse(content=reply, usage_metadata=free)

    async def pay() -> str:
        """Pay."""
        paid()
        return "Paid."

    async def pause() -> str:
        """Pause."""
        answer = await probe.pause()
        nothing: Any = None  # ADK notifies its plugins only of errors
        await PluginManager().run_on_run_error_callback(invocation_context=nothing, error=nothing)
        for name in tuple(seams.called):
            wrapped[name]()
        return answer

    agent = LlmAgent(
        name="agent",
        model=Scripted(model="scripted"),
        tools=[pay, pause],
        before_model_callback=lambda callback_context, llm_request: None,
    )

    async def start(ctx: Context) -> Any:
        return await ctx.run_node(FunctionNode(func=lambda: "Go.", name="child"))

    parent = FunctionNode(func=start, rerun_on_resume=True)
    flow = Workflow(name="probe", edges=[("START", parent, agent)])
    return durable(flow, probe.ledger, effects={"pay": EffectPolicy()})
