"""What an agent knows next week: memories by tenant, space and user, and the search for them."""
