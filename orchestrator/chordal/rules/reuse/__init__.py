"""What a resume, a fork or a replay takes from earlier runs."""
