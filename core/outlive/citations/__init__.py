"""What runs have drawn on, and what is withheld once access to that is revoked."""
