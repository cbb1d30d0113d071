"""A worker: Celery's main process, its slots, and the keeper that runs beside them."""
