"""`ledger.threads`: conversations, whichever framework has held them."""
