"""Flower, with our run pages and JSON API inside it.

Start at `server.py`. `routes.py` names the handler and the role for each path, `access.py` admits the
request, and `api.py` has a function for each endpoint. The scripts in `static/`, from `main.js`, draw the
pages with what the API returns.
"""
