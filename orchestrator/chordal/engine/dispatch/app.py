"""The Celery app. Every process that touches the broker builds it here, so their options agree."""

from celery import Celery

from chordal.engine.dispatch.celery_internals import IsolatedApp
from chordal.engine.dispatch.kombu_internals import broker_connection_class
from chordal_shared.ledger.connecting import address_of, keys_of, route_of
from chordal_shared.ledger.keys import LANE_SEPARATOR
from chordal_shared.model.offers import LANES
from chordal_shared.settings import Settings

RUN_OFFER = "chordal.run"
RUN_POOL = "chordal.drain"
RUN_JOIN = "chordal.join"


def make_app(settings: Settings) -> Celery:
    """The process must have opened the ledger, which finds out what the URL leads to."""
    url, tls = address_of(settings).broker()
    shared = {"global_keyprefix": keys_of(settings).broker}
    timeout = min(max(settings.lease, 2.0), 5.0)
    timeouts = {"socket_timeout": timeout, "socket_connect_timeout": timeout}
    app = IsolatedApp("chordal")
    app.conf.update(
        broker_url=url,
        result_backend=url,
        broker_use_ssl=tls,
        redis_backend_use_ssl=tls,
        broker_transport_options={
            **shared,
            "sep": LANE_SEPARATOR,
            "priority_steps": list(range(len(LANES))),
            # The ledger notices a lost message, so the broker need not spend two writes on tracking each.
            "ack_emulation": False,
            # A stalled connection is dropped after twice this. The default leaves a worker deaf for 51 s.
            "health_check_interval": timeout,
            **timeouts,
        },
        result_backend_transport_options={**shared, "retry_policy": {"max_retries": 1}},
        redis_socket_timeout=timeout,
        redis_socket_connect_timeout=timeout,
        broker_connection_max_retries=None,
        broker_connection_retry_on_startup=True,
        broker_channel_error_retry=True,
        task_default_queue="default",
        task_ignore_result=True,
        task_publish_retry=False,
        result_expires=86400,
        worker_send_task_events=True,
        worker_prefetch_multiplier=1,
        worker_disable_prefetch=True,
        worker_disable_rate_limits=True,
        worker_hijack_root_logger=False,
        worker_redirect_stdouts=False,
        # No task is acknowledged late, so this cancels none. Without it Celery warns at each reconnection.
        worker_cancel_long_running_tasks_on_connection_loss=True,
        # A spawned slot imports the steps, and may have to wait for Redis, before it says that it is up.
        worker_proc_alive_timeout=3600,
    )
    if route := route_of(settings):
        app.connect_through(broker_connection_class(route.connection_class), route.connection_class)
    return app
