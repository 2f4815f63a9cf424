"""The HTTP service. `api` is a plain ASGI application; `deployment` and `launch` put it on Ray Serve."""
