"""Workflows written in Python, which become HarnessXML."""
