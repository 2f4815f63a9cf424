"""Optimized CPU backends, each used only after a parity check against float32."""
