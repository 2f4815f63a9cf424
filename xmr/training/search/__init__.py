"""Fits the search: the fusion weights, the relevance calibration and the query adapters."""
