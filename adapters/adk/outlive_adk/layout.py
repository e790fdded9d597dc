"""Places are named after agents and nodes, so under a new name an effect would be sent again."""

import itertools
from collections.abc import Iterable

from google.adk.agents import BaseAgent, LlmAgent
from google.adk.events import Event
from google.adk.tools.agent_tool import AgentTool
from google.adk.workflow import BaseNode, Workflow

from outlive import StepKind
from outlive.adapter import Replay
from outlive_adk import private
from outlive_adk.events import static_path
from outlive_adk.guarding import tools_under


class Layout:
    """The agents and nodes that are declared under a root, each as `parent/name`."""

    def __init__(self, root: BaseNode) -> None:
        self._nodes = {node.name: node for node in private.nodes_under(root)}
        tops = [root, *(tool.agent for tool in tools_under(root) if isinstance(tool, AgentTool))]
        self._names = {top.name for top in tops} | {
            f"{node.name}/{child.name}"
            for top in tops
            for node in private.nodes_under(top)
            for child in private.children_of(node)
        }
        self.agents = {name for name, node in self._nodes.items() if isinstance(node, BaseAgent)}
        # The transcript names a lone agent before its tools start, which saves a write.
        self._is_lone = isinstance(root, LlmAgent) and len(self._names) == 1

    async def check(self, replay: Replay, events: Iterable[Event] = ()) -> None:
        """Stop a run that began under other names, and record these for later attempts."""
        for path in {static_path(event.node_info.path) for event in events} - {""}:
            for name in path.split("/"):
                if name not in self._nodes:
                    replay.left_path(f"it ran {name!r}, which the agent no longer has")
                    break
                if not isinstance(self._nodes[name], Workflow):
                    break  # what runs inside need not be declared
        known: set[str] = set()
        for count in itertools.count():
            if (found := replay.attempt.recorded(key := f"layout {count}")) is None:
                break
            known.update(found.value)
        gone, new = sorted(known - self._names), sorted(self._names - known)
        if gone and new:
            replay.left_path(f"it began with {gone[0]!r}, and the agent now has {new[0]!r} instead")
        if new and not self._is_lone:
            await replay.attempt.record.aio(key, new, kind=StepKind.NOTE, name="layout")
