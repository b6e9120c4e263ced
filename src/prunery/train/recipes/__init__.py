"""From settings to phases.

A recipe's file imports torch only inside its methods, so that --help and reports need none.
"""
