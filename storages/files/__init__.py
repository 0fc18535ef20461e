"""The file that a buffer is saved in, and its earlier versions."""
