"""Built-in steps that need no Python: `shell`, `container` and `inference`. They build on `adapters`."""
