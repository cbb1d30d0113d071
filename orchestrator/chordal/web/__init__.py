"""Flower, with our run pages and JSON API inside it.

Start at `server.py`. `access.py` admits each request, `handlers.py` routes it, and `api.py` has a function
for each endpoint. The scripts in `static/`, from `main.js`, draw the pages with what the API returns.
"""
