"""The whole declared schema: `metadata` with every record's tables loaded."""

import importlib
from pathlib import Path

from outlive.db import metadata

__all__ = ["metadata"]

_ROOT = Path(__file__).parent

for _path in sorted(_ROOT.glob("*/**/tables.py")):
    importlib.import_module(".".join(("outlive", *_path.relative_to(_ROOT).with_suffix("").parts)))
