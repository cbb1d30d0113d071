"""Schedules: a pinned plan that is run at the times that a cron expression names."""
