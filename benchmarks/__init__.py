"""Speed, memory and learning measurements. Each is a command: `python -m benchmarks.NAME`."""
