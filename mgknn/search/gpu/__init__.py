"""Screen on the tensor cores or in float32, verify in float64."""
