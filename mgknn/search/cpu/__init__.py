"""Screen with BLAS, verify in float64."""
