"""The ground floor: shifts, Fourier transforms, tensors, devices, limits and errors."""
