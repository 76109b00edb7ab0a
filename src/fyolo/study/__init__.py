"""Grid search for accuracy against latency, over architectures, input sizes, engines and precisions."""
