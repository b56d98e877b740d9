"""Checking, submitting and rerunning sweeps."""
