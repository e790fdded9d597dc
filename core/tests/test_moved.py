"""A module that has moved is still found under its released name."""

import importlib

from outlive import Page, values
from outlive.base.moved import MOVED


def test_a_released_name_gives_the_very_module():
    for old, new in MOVED.items():
        module = importlib.import_module(f"outlive.{old}")
        assert module is importlib.import_module(f"outlive.{new}")
        assert module.__spec__.name == f"outlive.{new}"


def test_a_class_stored_under_its_released_name_is_found():
    assert values.classes.find_class("outlive.records:Page", True) is Page
