"""A worker's processes: Celery's main process, its pool of slots, and the keeper that runs beside them.

Start at `main`. `tasks` is where a Celery message reaches a slot.
"""
