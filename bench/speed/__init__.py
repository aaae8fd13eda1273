"""`python -m bench.speed`. docs/performance.md gives the method."""
