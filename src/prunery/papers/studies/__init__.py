"""The papers' analysis of many runs: admission, cells, margins and their tables."""
