"""One module for each kind of encoder, with `describe_encoder` and `load_encoder`."""
