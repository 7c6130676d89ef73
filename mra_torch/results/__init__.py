"""What a run gives back, and its saved form."""
