"""The model ``y = a · A · g · θ[k] + noise``, and the textbook's version of each of its parts."""
