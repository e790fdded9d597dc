"""For users' unit tests of guarded tools."""

from outlive.testing.stand_ins import StandInSettings, stand_in

__all__ = ["StandInSettings", "stand_in"]
