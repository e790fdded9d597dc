"""A value of 128 KiB or more is stored once for a tenant, however many records have it.

An image in a user's message is also in the run's input, in history, perhaps in an artifact, and in
every fork of the thread. Each of these records keeps a small frame, and they share one *part* with
the image's bytes. With `blobs=` a part is an object in that store, and without it a row in the
database. One value may have up to 128 MiB.

A text or bytes of 64 KiB or more is shared, whether it is raw, in base64, in a data URL, in a JSON
string or in msgpack. These are not:

- Values of different tenants.
- Two spellings of a structure of many small items, such as a tool's rows in JSON and the text that
  the model is shown of them. Each spelling is stored once.
- Values that a framework's own serializer has encrypted, or that release 0.1 stored.

A part goes, with its object, when the last record that has it is deleted, overwritten, pruned or
erased. So erasing one user leaves a file that another user has sent too.

In an encrypted ledger each part is encrypted before it leaves the process, and is found by a keyed
digest. `reencrypt()` writes every object anew and removes the old one, and `key_usage()` counts
them. Without the key, one can see a part's size and tenant, and which records share it.
"""

# No record knows of this. A transaction cuts a large payload into a small frame, which stays in
# the row, and parts (`frames`, `parts`), and puts them together when it reads. Before it
# commits, it notes which rows hold which parts (`hold_sync`). Objects come and go between
# transactions (`transfers`).
