"""Failing each request of an operation in turn, without sending all those before it again."""

import copy
import io
import random
import sys
import uuid
from contextlib import contextmanager

import pytest


class _Body(io.BytesIO):
    async def read(self, *size):
        return super().read(*size)


class Replay:
    """Runs `act` once against the server, and keeps this process's replies."""

    def __init__(self, s3, act):
        self._s3, self._calls = s3, []
        s3.watch()
        with self._patched(self._record):
            act()
        self.requests = s3.requests

    async def _record(self, send):
        before = self._s3.objects()
        try:
            reply = await send()
            if "Body" in reply:
                reply["Body"] = _Body(await reply["Body"].read())
        except Exception as error:
            self._calls.append((before, error))
            raise
        self._calls.append((before, copy.deepcopy(reply)))
        return reply

    @contextmanager
    def failing(self, number, failure, since=None):
        """For `act` again. Requests are sent from `since` on, by default the failing one."""
        since = number if since is None else since
        replies = [reply for _, reply in self._calls[:since]]

        async def answer(send):
            if not replies:
                return await send()
            if isinstance(reply := replies.pop(0), Exception):
                raise reply
            return copy.deepcopy(reply)

        self._s3.reset(self._calls[since][0])
        self._s3.watch(lambda request: failure if since + request.number == number else None)
        with self._patched(answer):
            yield
        failed = self._s3.requests[number - since]
        assert since < number or failed.path == self.requests[number].path
        self._s3.watch()

    @contextmanager
    def _patched(self, answer):
        """Files get the same names each time."""
        from aiobotocore.client import AioBaseClient

        send, usual, seeded = AioBaseClient._make_api_call, uuid.uuid4, random.Random(0)

        def uuid4():
            ours = sys._getframe(1).f_globals["__name__"].startswith("mgknn.storage")
            return uuid.UUID(int=seeded.getrandbits(128)) if ours else usual()

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(AioBaseClient, "_make_api_call", lambda *a: answer(lambda: send(*a)))
            patch.setattr(uuid, "uuid4", uuid4)
            yield
