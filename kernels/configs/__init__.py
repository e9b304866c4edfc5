"""Entries, the files that hold them, and finding the one that applies to a problem."""
