"""Counting work, so that a test of how a cost grows needs no clock."""

import sys


def calls_made(action):
    """How many functions `action()` calls, built-in ones included."""
    count, before = 0, sys.getprofile()

    def note(frame, event, argument):
        nonlocal count
        count += event in ("call", "c_call")

    sys.setprofile(note)
    try:
        action()
    finally:
        sys.setprofile(before)
    return count
