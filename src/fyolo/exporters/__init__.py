"""Export a model for use outside Python. Each format is a module that verifies its own output."""
