"""Which model the data support: which assumptions, and how many classes."""
