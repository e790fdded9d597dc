"""Hypothesis strategies for the grammar of `outlive_conformance.generated`."""

import sys

from hypothesis import strategies as st

from outlive_conformance.generated import grammar as g

TRAIL = "outlive.kernel.trail"

_attempts = st.sampled_from([None, "odd", "even"])
_steps = st.builds(g.Step, st.sampled_from([0, 1, 1, 2, g.ALWAYS]), _attempts, _attempts)
_sends = st.builds(
    g.Send,
    st.booleans(),
    st.sampled_from([None, None, None, None, "given", "given", "denied"]),
    st.sampled_from([0, 0, 0, 0, 0, 1, 1, g.ALWAYS]),
    _attempts,
    _attempts,
)
_interruptions = st.sampled_from([g.Pause(), g.Outage()])
_choosers = st.sampled_from(["step", "timeout", "race", "unrecorded", "unrecorded"])


@st.composite
def _nodes(draw, leaves):
    """A tree with exactly that many leaves. The order of each list is the way that it shrinks."""
    wrap = draw(st.sampled_from([None, None, None, None, None, g.Apart, g.Apart, g.Retry]))
    if leaves == 1:
        node = draw(draw(st.sampled_from([_sends, _sends, _sends, _steps, _interruptions])))
    else:
        left = draw(st.integers(1, leaves - 1))
        kind = draw(st.sampled_from([g.Then, g.Both, g.Branch, g.Try]))
        first, second = draw(_nodes(left)), draw(_nodes(leaves - left))
        if kind is g.Try and draw(st.booleans()):
            first = g.Then(g.Step(failures=1), first)  # or few fallbacks would ever be reached
        node = g.Branch(draw(_choosers), first, second) if kind is g.Branch else kind(first, second)
    return wrap(node) if wrap else node


@st.composite
def _parts(draw):
    """Most end in an interruption, since a part that has returned is not replayed everywhere."""
    node = draw(_nodes(draw(st.integers(1, 5))))
    for interruption in draw(st.lists(_interruptions, min_size=draw(_MOSTLY), max_size=2)):
        node = g.Then(node, interruption)
    return node


_MOSTLY = st.sampled_from([0, 1, 1, 1])


def _rounds(parts):
    return st.lists(st.lists(parts, min_size=1, max_size=2).map(tuple), min_size=1, max_size=2).map(
        tuple
    )


@st.composite
def _outer_parts(draw):
    nested = draw(st.sampled_from([False, False, False, False, True]))
    return g.Nested(draw(_rounds(_parts()))) if nested else draw(_parts())


def cases(*, killed):
    kills = st.lists(st.sampled_from(range(2, 30)), min_size=1, max_size=2).map(tuple)
    return st.builds(
        g.Case, _rounds(_outer_parts()), st.booleans(), kills if killed else st.just(())
    )


def set_patience(seconds):
    """The released code holds no send back, and these tests are also run against that."""
    if trail := sys.modules.get(TRAIL):
        trail.PATIENCE = seconds


def lose_patience():
    set_patience(0.1)
