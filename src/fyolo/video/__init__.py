"""Video files, cameras and streams: decoding, encoding and a browser preview."""
