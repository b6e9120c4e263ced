"""Measured latency, ours beside other runtimes'."""
