"""Stage 3: what each call computes, and the layout of the tables that it reads."""
