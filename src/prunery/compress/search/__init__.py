"""Pruning for a goal: the fastest or smallest model within a budget."""
