"""Maps between observations and the Fourier coefficients that the model is about."""
