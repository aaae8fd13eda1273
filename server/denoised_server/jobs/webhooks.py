"""Tells applications that a job has ended, as Standard Webhooks describes."""

import asyncio
import json
import logging
import random
import ssl
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from http import HTTPStatus

import httpx
from google.protobuf.json_format import MessageToDict
from standardwebhooks import Webhook

from denoised.v1 import images_pb2 as pb
from denoised_server.destinations import is_allowed
from denoised_server.jobs import states
from denoised_server.settings import Settings
from denoised_server.store.records import Delivery, StoreUnavailable
from denoised_server.store.sqlite import SqliteStore
from denoised_server.tasks import Tasks

_log = logging.getLogger(__name__)

_AT_ONCE = 64
_TIMEOUT_SECONDS = 15
_MAX_TRIES = 32  # about a day, by _back_off
_STORE_RETRY_SECONDS = 5


def delivery_for(job: pb.Job, tenant: str) -> Delivery:
    body = {
        "type": f"job.{states.name_of(job.state)}",
        "timestamp": job.finish_time.ToJsonString(),
        "data": MessageToDict(
            job, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
        ),
    }
    return Delivery(job.id, tenant, job.spec.webhook_url, json.dumps(body), due_time=time.time())


class Courier:
    """Delivers what is in the store, at least once, so a restart only delays it."""

    def __init__(self, store: SqliteStore, settings: Callable[[], Settings]) -> None:
        self._store = store
        self._settings = settings
        self._sending: set[str] = set()
        self._news = asyncio.Event()

    def wake(self) -> None:
        self._news.set()

    async def run(self) -> None:
        tasks = Tasks()
        limits = httpx.Limits(max_connections=_AT_ONCE)
        # The system's certificate authorities, and never a proxy or .netrc from the environment.
        transport = httpx.AsyncHTTPTransport(verify=ssl.create_default_context(), limits=limits)
        async with httpx.AsyncClient(transport=transport, trust_env=False, timeout=None) as client:
            try:
                while True:
                    self._news.clear()
                    wait = await self._send_due(client, tasks)
                    with suppress(TimeoutError):
                        await asyncio.wait_for(self._news.wait(), wait)
            finally:
                await tasks.cancel()

    async def _send_due(self, client: httpx.AsyncClient, tasks: Tasks) -> float | None:
        """Returns how long it is until the next one is due."""
        try:
            room = _AT_ONCE - len(self._sending)
            deliveries = await self._store.next_deliveries(room, self._sending)
        except StoreUnavailable:
            return _STORE_RETRY_SECONDS
        for delivery in deliveries:
            if (wait := delivery.due_time - time.time()) > 0:
                return wait
            self._sending.add(delivery.job_id)
            tasks.spawn(self._deliver(client, delivery))
        return None

    async def _deliver(self, client: httpx.AsyncClient, delivery: Delivery) -> None:
        problem, final = await self._post(client, delivery)
        final = final or delivery.failures + 1 >= _MAX_TRIES
        if problem:
            then = "giving up" if final else "will retry"
            _log.warning("webhook for %s failed: %s; %s", delivery.job_id, problem, then)
        while True:
            try:
                if final:
                    await self._store.delete_delivery(delivery.job_id)
                else:
                    due_time = time.time() + _back_off(delivery.failures)
                    await self._store.postpone_delivery(delivery.job_id, due_time)
                break
            except StoreUnavailable:
                await asyncio.sleep(_STORE_RETRY_SECONDS)
        self._sending.discard(delivery.job_id)
        self.wake()

    async def _post(self, client: httpx.AsyncClient, delivery: Delivery) -> tuple[str | None, bool]:
        """Returns what went wrong, if anything, and whether this try was the last."""
        settings = self._settings()
        tenant = settings.tenants.get(delivery.tenant)
        secret = (tenant and tenant.webhook_secret) or settings.webhooks.secret
        if not secret or not is_allowed(httpx.URL(delivery.url), settings.webhooks.allow):
            return "its destination is no longer in webhooks.allow", True
        message_id, now = f"msg_{delivery.job_id}", datetime.now(UTC)
        signer = Webhook(secret.get_secret_value())
        headers = {
            "content-type": "application/json",
            "user-agent": "denoised",
            "webhook-id": message_id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": signer.sign(message_id, now, delivery.body),
        }
        # Built apart from the client, so that no receiver's cookies are ever sent back.
        request = httpx.Request("POST", delivery.url, content=delivery.body, headers=headers)
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                response = await client.send(request, stream=True, follow_redirects=False)
                await response.aclose()
        except Exception as error:  # whatever a receiver can cause is one more failed try
            return type(error).__name__, False
        if response.is_success:
            return None, True
        return f"status {response.status_code}", response.status_code == HTTPStatus.GONE


def _back_off(failures: int) -> float:
    return min(3.0**failures, 3600) * random.uniform(0.9, 1.1)
