"""Names for LangGraph's namespaces. The mapping to spaces and users is in core."""

from outlive.adapter.memory import namespaces

memory_namespace = namespaces.memory_namespace
