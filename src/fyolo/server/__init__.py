"""Detection over HTTP: an ASGI application on Uvicorn."""
