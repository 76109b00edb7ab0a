"""Compile a model to machine code: graph passes, kernel selection, scheduling, memory planning and rendering."""
