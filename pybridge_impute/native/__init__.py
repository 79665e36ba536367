"""The Python engine: R's random stream and the compiled kernels."""
