"""Search over a collection: its index, signals, fusion and filters."""
