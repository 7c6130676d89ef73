"""Draws from the model: rows and particle images."""
