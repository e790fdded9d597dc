"""The manual's pages, and playing one as a reader would.

A block with `title="name"` is a file that the reader saves, or adds to if the title ends in
", continued". A `console` block is a terminal: each `$` line is typed, and must print what stands
below it, where `...` matches anything. Other blocks are fragments, and claim nothing.
"""

import contextlib
import doctest
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[3]
DOCS = ROOT / "docs"
PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    *sorted(page for page in DOCS.rglob("*.md") if "node_modules" not in page.parts),
]
_ENDED = "the command ended with"


def name(page):
    return str(page.relative_to(ROOT))


def blocks(page):
    """Each as its language, its title or None, and its text."""
    for token in MarkdownIt().parse(page.read_text()):
        if token.type == "fence":
            title = re.search(r'title="(.*)"', token.info)
            yield token.info.partition(" ")[0], title and title[1], token.content


def programs(page):
    return [text for language, _, text in blocks(page) if language == "python"]


def _script(page):
    """One shell does it all, so that an `export` or a process in the background lasts."""
    lines, typed = [], []
    for language, title, text in blocks(page):
        if title:
            path = title.removesuffix(", continued")
            into = ">" if path == title else ">>"
            lines.append(f"printf '%s\\n' {shlex.quote(text)} {into} {shlex.quote(path)}")
        elif language == "console":
            for command, shown in re.findall(
                r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", text, re.M
            ):
                lines += [command, f'echo "{_ENDED} $?"']
                typed.append((command, shown))
    return "\n".join(lines), typed


def is_playable(page):
    """The applications in `examples` have tests of their own."""
    return "examples" not in page.parts and any(kind == "console" for kind, *_ in blocks(page))


def _run(script, folder):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    # With a developer's own `OUTLIVE_URL`, a page's commands would write to a real ledger.
    env = {k: v for k, v in os.environ.items() if not k.startswith(("PYTEST_", "OUTLIVE_"))}
    env.update(PATH=path, COLUMNS="100", PYTHONUNBUFFERED="1")
    env.update(PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")  # a reader has none of this project's plugins
    with (folder / ".terminal").open("w+") as terminal:
        shell = subprocess.Popen(
            ["bash", "-c", script],
            cwd=folder,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=terminal,
            stderr=terminal,
            start_new_session=True,
        )
        try:
            shell.wait()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)  # what the page has left in the background
        terminal.seek(0)
        # A terminal prints the one word, and a script a whole line.
        return re.sub(r"^bash: line \d+: +\d+ Killed.*", "Killed", terminal.read(), flags=re.M)


def play(page, folder):
    """What the page's commands did otherwise than it shows."""
    script, typed = _script(page)
    answers = re.findall(rf"(.*?){_ENDED} (\d+)\n", _run(script, folder), re.DOTALL)
    faults = [] if len(answers) == len(typed) else ["The shell ended early."]
    loosely = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    for (command, shown), (printed, status) in zip(typed, answers, strict=False):
        shows_failure = re.search(r"Killed|failed|Error|^outlive: ", shown, re.M)
        is_as_shown = doctest.OutputChecker().check_output(shown, printed, loosely)
        if not is_as_shown or (status != "0" and not shows_failure):
            faults.append(f"$ {command}\nended with {status}, and printed:\n{printed}")
    return faults
