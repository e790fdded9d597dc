"""LangGraph and LangChain: their driver and their programs."""
