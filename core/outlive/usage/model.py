from dataclasses import dataclass


@dataclass(frozen=True)
class ModelUsage:
    """What one model call used, as its provider reported it."""

    model: str
    input_tokens: int = 0
    output_tokens: int = 0
