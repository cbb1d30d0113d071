"""Steps in a project that has a Celery app of its own."""

import os
from concurrent.futures import ThreadPoolExecutor

from celery import Celery, current_app, current_task, shared_task
from celery.result import assert_will_not_block

from chordal import step

app = Celery("theirs")


@shared_task(name="theirs.shared")
def shared(how):
    pass


@app.task(name="theirs.own")
def own(how):
    pass


@step("send")
def send():
    shared.delay("shared")
    own.delay("own")
    with ThreadPoolExecutor() as pool:
        pool.submit(lambda: shared.delay("in a thread")).result()
    assert_will_not_block()
    variables = {name: value for name, value in os.environ.items() if name.startswith(("CELERY_", "FORKED_"))}
    return {"seen": {"app": current_app.main, "in a task": bool(current_task), "variables": variables}}
