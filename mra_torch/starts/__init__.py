"""Where the likelihood starts: from moments, from a decomposition, or by aligning rows."""
