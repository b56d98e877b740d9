"""Frozen code: the copy that a job runs, and the record of what it was. docs/frozen-code.md states the rules."""
