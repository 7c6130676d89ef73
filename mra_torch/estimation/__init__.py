"""Fitting the model: to its moments, and by likelihood."""
