"""Low-level tools for the kernels, under plain names."""
