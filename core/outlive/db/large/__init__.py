"""Large values: stored once for a tenant, in the database or as objects, and gone with their rows.

No record knows of this. A transaction cuts a large payload into a small frame, which stays in the
row, and parts (`frames`, `parts`), and puts them together when it reads. Before it commits, it
notes which rows hold which parts (`hold_sync`). Objects come and go between transactions
(`transfers`).
"""
