"""Benchmark the web export in Chromium: latency against onnxruntime-web, and mAP against the native engine."""
