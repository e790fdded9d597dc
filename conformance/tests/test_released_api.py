"""A program written against a release keeps working."""

import re
from pathlib import Path

import public_api

import outlive


def test_the_public_api_is_the_recorded_one():
    recorded, present = set(public_api.SNAPSHOT.read_text().splitlines()), public_api.describe()
    assert sorted(recorded - present) == [], "These were released, and must keep working."
    assert sorted(present - recorded) == [], "These are new. Record them with `make api`."


def test_the_reference_names_every_export_of_the_core():
    page = (Path(__file__).parents[2] / "docs" / "reference.md").read_text()
    assert sorted(set(outlive.__all__) - set(re.findall(r"\w+", page))) == []
