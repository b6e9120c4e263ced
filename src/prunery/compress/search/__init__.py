"""The search: `loop` tries the candidates that a strategy proposes, and picks one within limits."""
