"""From a valid document to the immutable plan."""
