"""The engine's planned program, written out as C and as WebAssembly. Imports no torch."""
