"""Compare the INT8 speed of this version of fyolo with that of another."""
