"""`fyolo.val`, `fyolo.quantize` and `fyolo.export`, which the commands of the same names wrap."""
