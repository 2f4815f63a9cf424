"""Encoding on a GPU: float16 inference, fed by a pool of decoder processes."""
