"""C for microcontrollers: integers only, and row by row, so that it needs little RAM."""
