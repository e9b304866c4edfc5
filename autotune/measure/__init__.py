"""Timing candidates on a noisy machine, and deciding which is faster."""
