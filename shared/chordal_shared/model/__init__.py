"""The data that crosses process boundaries."""
