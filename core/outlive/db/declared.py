"""The whole declared schema: `metadata` with every record's tables loaded."""

import importlib
from pathlib import Path

from outlive.db.schema import metadata

__all__ = ["metadata"]

_ROOT = Path(__file__).parents[1]

for _path in sorted(_ROOT.glob("*/**/tables.py")):
    importlib.import_module(".".join(("outlive", *_path.relative_to(_ROOT).with_suffix("").parts)))

for _table in metadata.tables.values():
    for _index in _table.indexes:
        if "where" in _index.info:
            for _dialect in ("sqlite", "postgresql"):
                _index.dialect_options[_dialect]["where"] = _index.info["where"]
        if "using" in _index.info:
            _index.dialect_options["postgresql"]["using"] = _index.info["using"]
