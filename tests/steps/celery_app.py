"""Tasks as a Celery project has them. The broker is in memory, so a message that was sent can be seen."""

from pathlib import Path

from celery import Celery, Task, current_app, shared_task
from celery.exceptions import Ignore

app = Celery("shop", broker="memory://")


def note(journal, text):
    with Path(journal).open("a") as file:
        file.write(f"{text}\n")


@app.task
def add(x, y=1):
    return x + y


@shared_task(acks_late=True)
def describe(names: list[str]) -> dict:
    return {"count": len(names), "app": current_app.main}


class Noted(Task):
    def on_retry(self, exc, task_id, args, kwargs, einfo):
        note(kwargs["journal"], "on_retry")

    def on_success(self, retval, task_id, args, kwargs):
        note(kwargs["journal"], "on_success")


@app.task(bind=True, base=Noted, max_retries=2, name="shop.charge")
def charge(self, journal, refusals):
    note(journal, f"try {self.request.retries}")
    if self.request.retries < refusals:
        raise self.retry(exc=ConnectionRefusedError("busy"), countdown=0.01)
    return self.request.id


@app.task(autoretry_for=(KeyError,), retry_kwargs={"max_retries": 5, "countdown": 0})
def look_up(journal, error):
    note(journal, "try")
    if len(Path(journal).read_text().split()) < 3:
        raise {"key": KeyError, "other": ValueError, "ignore": Ignore}[error]()
    return "found"


@app.task(bind=True)
def count_down(self, n):
    raise self.retry(kwargs={"n": n - 1}, countdown=0)
