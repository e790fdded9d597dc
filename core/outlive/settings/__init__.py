"""Settings: versioned configuration for each agent, with encrypted secrets."""
