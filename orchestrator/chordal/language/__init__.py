"""From a HarnessXML document to an immutable plan: reading, expressions, validation and planning."""
