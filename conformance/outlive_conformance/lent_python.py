"""A Python that `nobody` can run. Root's own may lie in a folder that is closed to others."""

import re
import shutil
import sys
import sysconfig
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

_UNNEEDED = shutil.ignore_patterns(
    "site-packages", "dist-packages", "test", "idlelib", "ensurepip", "config-*", "*.opt-?.pyc"
)


def copy_python(home: Path, distributions: Iterable[str]) -> tuple[Path, dict[str, str]]:
    """Copy this interpreter, and those distributions with what they require, into `home`.

    Returns the program, and the environment in which it finds the rest.
    """
    library = Path(sysconfig.get_path("stdlib"))
    program, libraries, packages = home / "python", home / library.parent.name, home / "packages"
    shutil.copytree(library, libraries / library.name, ignore=_UNNEEDED)
    shutil.copy2(sys.executable, program)
    for shared in library.parent.glob("libpython*.so.*"):
        shutil.copy2(shared, libraries)
    for distribution in _with_requirements(distributions):
        for top in {file.parts[0] for file in distribution.files or ()} - {"..", "__pycache__"}:
            source = Path(str(distribution.locate_file(top)))
            if source.is_dir():
                shutil.copytree(source, packages / top, dirs_exist_ok=True)
            else:
                packages.mkdir(exist_ok=True)
                shutil.copy2(source, packages)
    for path in (home, *home.rglob("*")):
        path.chmod(0o755)  # whatever the umask was, then or now
    found_at = {"PYTHONHOME": home, "PYTHONPATH": packages, "LD_LIBRARY_PATH": libraries}
    return program, {name: str(path) for name, path in found_at.items()}


def _with_requirements(names: Iterable[str]) -> Iterable[metadata.Distribution]:
    """Those that are installed. A requirement of another platform's is not."""
    left, found = list(names), dict[str, metadata.Distribution]()
    while left:
        distribution = next(iter(metadata.distributions(name=left.pop())), None)
        if distribution is not None and distribution.name not in found:
            found[distribution.name] = distribution
            needs = [line for line in distribution.requires or () if "extra" not in line]
            left += [re.split(r"[^\w.-]", line)[0] for line in needs]
    return found.values()
