"""An AG-UI endpoint for a durable agent."""
