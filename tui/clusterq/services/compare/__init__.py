"""Runs side by side. docs/compare.md states the rules."""
