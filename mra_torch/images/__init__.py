"""Operations on square images: shifts, crops, rotations and the Fourier–Bessel basis."""
