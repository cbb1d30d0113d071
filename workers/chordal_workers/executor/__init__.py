"""A slot is one of a worker's pool processes. It runs one Celery task, and one step, at a time."""
