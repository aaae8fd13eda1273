"""Faults and long runs against real servers, with checks. See docs/durability.md."""
