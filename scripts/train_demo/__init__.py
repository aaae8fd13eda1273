"""Trains the `demo` model. See docs/demo.md."""
