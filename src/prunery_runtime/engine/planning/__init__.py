"""Stage 2: from steps to a program of calls and tables, which holds only offsets."""
