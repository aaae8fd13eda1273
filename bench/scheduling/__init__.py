"""The scheduler on simulated devices: `python -m bench.scheduling`."""
