"""A program written against a release keeps working."""

import public_api


def test_the_public_api_is_the_recorded_one():
    recorded, present = set(public_api.SNAPSHOT.read_text().splitlines()), public_api.describe()
    assert sorted(recorded - present) == [], "These were released, and must keep working."
    assert sorted(present - recorded) == [], "These are new. Record them with `make api`."
