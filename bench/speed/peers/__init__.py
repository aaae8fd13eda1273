"""The other servers. Each `*_server` module runs in that peer's own environment."""
