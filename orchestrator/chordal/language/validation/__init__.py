"""Every rule that can be checked before a workflow runs."""
