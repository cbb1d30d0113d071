"""Celery: the app that workers, clients and Flower share, and the messages that carry offers."""
