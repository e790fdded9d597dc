"""ADK retries a workflow's agent from its input alone. Its model would make every call again."""

from google.adk.agents import Context
from google.genai import types


class Exchange:
    """The tool calls and results of one run of an agent, kept across ADK's retries of it."""

    def __init__(self) -> None:
        self._tries: list[int] | None = None
        self._restarted = False
        self._earlier: int | None = None
        """How many of a request's calls and results are from before this run of the agent."""
        self._own: list[types.Content] = []
        self._dropped: list[types.Content] = []

    def start(self, node: Context | None) -> None:
        """The agent starts in `node`: for a retry of that or of a node around it, or anew."""
        tries = []
        while node is not None:
            tries.append(node.attempt_count)
            node = node.parent_ctx
        if self._tries in (None, tries):
            self._earlier, self._own, self._dropped = None, [], []
        self._tries, self._restarted = tries, True

    def restore(self, contents: list[types.Content]) -> None:
        """Put back into a request what a retry has left out."""
        found = [index for index, content in enumerate(contents) if _is_about_tools(content)]
        if self._earlier is None:
            self._earlier = len(found)
        own = found[self._earlier :]
        if self._restarted and not own:
            self._dropped += self._own
        self._restarted, self._own = False, [contents[index] for index in own]
        position = own[0] if own else len(contents)
        contents[position:position] = [content.model_copy(deep=True) for content in self._dropped]


def _is_about_tools(content: types.Content) -> bool:
    return any(part.function_call or part.function_response for part in content.parts or ())
