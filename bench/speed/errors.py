class BenchError(Exception):
    """The benchmark cannot go on, or a side gave a wrong answer, so no figure would be sound."""
