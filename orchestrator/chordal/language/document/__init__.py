"""HarnessXML text: reading it, writing it and signing it."""
