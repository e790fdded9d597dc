"""A stand-in for the model, which decides by the last thing that it heard."""

from collections.abc import AsyncGenerator

from google.adk.models import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.genai.types import (
    FunctionResponse,
    GenerateContentResponseUsageMetadata,
    ModelContent,
    Part,
)


class Scripted(BaseLlm):
    model: str = "scripted"

    async def generate_content_async(
        self, llm_request: LlmRequest, stream: bool = False
    ) -> AsyncGenerator[LlmResponse, None]:
        last = (llm_request.contents[-1].parts or [Part()])[-1]
        usage = GenerateContentResponseUsageMetadata(prompt_token_count=1)
        yield LlmResponse(
            content=ModelContent(decide(last.function_response)), usage_metadata=usage
        )


def decide(heard: FunctionResponse | None) -> Part:
    match heard:
        case FunctionResponse(response={"error": error}):
            return Part(text=error)
        case FunctionResponse(name="open_invoices", response={"open": [invoice, *_]}):
            return Part.from_function_call(name="charge", args={"invoice": invoice})
        case FunctionResponse(name="open_invoices"):
            return Part(text="Everything is paid.")
        case FunctionResponse(name="charge", response={"invoice": invoice}):
            receipt = {"invoice": invoice, "text": "Paid, with thanks."}
            return Part.from_function_call(name="mail_receipt", args=receipt)
    return Part.from_function_call(name="open_invoices", args={})
