"""Checking, tuning and measuring a new device, inside a time budget. See docs/qualifying.md."""
