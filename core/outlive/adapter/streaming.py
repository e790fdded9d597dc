"""Whether a model's stream can stand in for its plain call."""

from collections.abc import Collection, Iterable


def streams_alike(
    owners: Iterable[object], plain: Collection[str], streaming: Collection[str]
) -> bool:
    """False if only a `plain` method was overridden: a stream would go round what that adds.

    `owners` are where the model's methods are looked up, in that order, such as its class's MRO.
    """
    for names in (getattr(owner, "__dict__", {}).keys() for owner in owners):
        streams = not names.isdisjoint(streaming)
        if streams or not names.isdisjoint(plain):
            return streams
    return False
