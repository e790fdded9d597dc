"""Google ADK publishes its source without its tests, so there are none to run against Outlive.

This checks that it is still so, and fails once a release has tests that should be run.
"""

import sys

import common

if __name__ == "__main__":
    root = common.fetch_sdist("google-adk")
    published = sorted(str(path.relative_to(root)) for path in root.glob("tests/**/test_*.py"))
    if published:
        sys.exit(
            f"The source of {root.name} has {len(published)} test files, such as {published[0]}. "
            "Run those for its stores from this script."
        )
    print(f"Google ADK: 0 tests run. The source distribution of {root.name} has none.")
