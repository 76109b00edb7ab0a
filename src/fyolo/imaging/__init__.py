"""Image files: discovery, decoding, encoding and drawing."""
