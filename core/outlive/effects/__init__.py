"""Effects: what an agent did to the world, one row for each intent."""
