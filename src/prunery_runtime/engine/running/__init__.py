"""Stage 4: compiling a program for this processor, and running it on threads."""
