"""The inverted index behind keyword search: tokens, postings and spelling correction."""
