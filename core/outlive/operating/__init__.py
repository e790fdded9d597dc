"""Operating a ledger: what the command line and the console share."""
