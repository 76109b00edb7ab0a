"""Multi-object tracking, and the events of lines and zones. It depends on neither a detector nor a video."""
