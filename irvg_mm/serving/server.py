"""The FastAPI application of `irvg serve`. Requires the `serve` extra."""

import asyncio
import re
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from hmac import compare_digest
from ipaddress import ip_address
from itertools import count, islice
from threading import Lock
from typing import Annotated, NamedTuple, override

from fastapi import APIRouter, Depends, FastAPI, File, HTTPException, Request, Response, UploadFile
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer
from pydantic import BaseModel, Field
from starlette.datastructures import FormData
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

from irvg_mm import __version__
from irvg_mm.apis.inference_inputs import ImageRequest, InferenceOptions
from irvg_mm.apis.inference_results import PredictionLine
from irvg_mm.apis.inferencer import GroundingInferencer
from irvg_mm.errors import InputError
from irvg_mm.records import Record
from irvg_mm.serving import (
    MAX_TEXT_COUNT,
    MAX_TOTAL_TEXT_LENGTH,
    MAX_UPLOAD_BYTES,
    MAX_UPLOAD_MEBIBYTES,
)
from irvg_mm.utils.boxes import Box
from irvg_mm.utils.text import quote_value

UPLOAD_TIMEOUT_SECONDS = 60

_MAX_FILE_NAME_LENGTH = 255
_MAX_FIELD_COUNT = 1000  # Bounds the parsing time of a form that exceeds MAX_TEXT_COUNT.
_FIELD_REQUIREMENTS = {
    'photo': 'upload one file as the field photo; a URL or a path is not opened',
    'text': 'send each expression as a string field named text',
    'threshold': 'the threshold must be one number from 0 to 1',
}


class GroundingForm(BaseModel, extra='forbid'):
    """The fields of a grounding request."""

    photo: UploadFile = Field(description='The image file.')
    text: list[str] = Field(
        description='An expression. Repeat the field to send several.',
        json_schema_extra={'minItems': 1, 'maxItems': MAX_TEXT_COUNT},
    )
    threshold: float | None = Field(
        None, ge=0, le=1, description="The minimum score of a present target; default: the model's."
    )


class Prediction(BaseModel):
    """A line of `irvg predict --json`. A box is x1, y1, x2, y2 in the upright image's pixels."""

    image: str
    text: str
    present: bool
    score: float
    boxes: list[Box]
    scores: list[float] = []
    candidate: Box
    unmatched: list[str] = []
    truncated: bool = False


class Predictions(BaseModel):
    """One prediction per text, in request order."""

    predictions: list[Prediction]


class ErrorResponse(BaseModel):
    """A failed request, with the reason in `detail`."""

    detail: str


def create_server_app(
    inferencer: GroundingInferencer,
    *,
    token: str | None,
    loopback_host: str | None,
    queue_size: int,
    batch_size: int,
) -> FastAPI:
    """Create the ASGI application.

    Args:
        inferencer: The loaded model.
        token: The bearer token that `/v1/ground` requires, or None.
        loopback_host: The listening host if it is a loopback address, or None. If it is set,
            requests whose Host header names another machine are rejected.
        queue_size: The maximum number of requests between the start of upload and the response.
        batch_size: The maximum number of images in a forward pass.
    """
    worker = _InferenceWorker(inferencer, batch_size)
    app = FastAPI(
        title='irvg_mm',
        summary='Robust visual grounding: the box, or "not present".',
        version=__version__,
        # FastAPI's documentation pages load remote scripts, and its schema route is unguarded.
        openapi_url=None,
        exception_handlers={
            InputError: _handle_input_error,
            RequestValidationError: _handle_validation_error,
            Exception: _handle_internal_error,
        },
    )
    app.state.guard = _RequestGuard(token, loopback_host, queue_size)
    router = APIRouter(route_class=_GuardedRoute)

    @router.post(
        '/v1/ground',
        operation_id='ground',
        responses={
            200: {'model': Predictions, 'description': 'One prediction per text, in order.'},
            '4XX': {'model': ErrorResponse, 'description': 'The request is invalid.'},
            503: {'model': ErrorResponse, 'description': 'The queue is full; see `Retry-After`.'},
        },
        # This only adds the scheme to the OpenAPI schema. `_RequestGuard` checks the token.
        dependencies=[Depends(HTTPBearer(auto_error=False))] if token else [],
    )
    async def ground_texts(
        form: Annotated[GroundingForm, File()], request: Request
    ) -> JSONResponse:
        """Locate what each text refers to in the image, or report that it is not present."""
        _check_text_limits(form.text)
        for text in form.text:
            inferencer.check_text(text)
        # The file name only labels the predictions, and is never opened.
        name = (form.photo.filename or 'photo')[:_MAX_FILE_NAME_LENGTH]
        records = [Record(name, text, None) for text in form.text]
        image_bytes = await form.photo.read()
        prediction = asyncio.create_task(worker.predict(image_bytes, records, form.threshold))
        # After the request body, the only remaining ASGI message is `http.disconnect`.
        disconnect = asyncio.ensure_future(request.receive())
        await asyncio.wait([prediction, disconnect], return_when=asyncio.FIRST_COMPLETED)
        disconnect.cancel()
        if prediction.cancel():
            raise HTTPException(400, 'the client disconnected before the response')
        return JSONResponse({'predictions': prediction.result()})

    @router.get('/health', operation_id='health')
    async def get_health() -> dict[str, str]:
        """Respond once the model is loaded, even while it is busy."""
        return {'status': 'ok'}

    @router.get('/openapi.json', include_in_schema=False)
    async def get_openapi_schema() -> JSONResponse:
        return JSONResponse(app.openapi())

    app.include_router(router)
    return app


class _GuardedRoute(APIRoute):
    """Runs the guard first. A dependency would run only after FastAPI has read the whole body."""

    @override
    def get_route_handler(self) -> Callable[[Request], Coroutine[None, None, Response]]:
        return partial(self._handle_request, super().get_route_handler())

    @staticmethod
    async def _handle_request(
        handler: Callable[[Request], Awaitable[Response]], request: Request
    ) -> Response:
        guard: _RequestGuard = request.app.state.guard
        guard.check_host(request)
        if request.method != 'POST':
            return await handler(request)
        guard.check_token(request)
        _check_body_size(int(request.headers.get('content-length', 0)))
        if not request.headers.get('content-type', '').lower().startswith('multipart/form-data'):
            raise HTTPException(415, 'send multipart/form-data, with the fields photo and text')
        if request.query_params:
            name = quote_value(next(iter(request.query_params)))
            raise InputError(f'unknown query parameter {name}; send it as a field of the form')
        with guard.reserve_queue_slot():
            return await handler(_UploadRequest(request.scope, request.receive))


@dataclass
class _RequestGuard:
    """Access control and the queue limit. `create_server_app` documents the fields."""

    token: str | None
    loopback_host: str | None
    queue_size: int
    active_count: int = 0

    def check_host(self, request: Request) -> None:
        """Block DNS rebinding: a page can resolve its name to 127.0.0.1, but still sends it."""
        if not self.loopback_host:
            return
        host = re.sub(r':\d+$', '', request.headers.get('host', '')).strip('[]').lower()
        try:
            is_local = ip_address(host).is_loopback
        except ValueError:
            is_local = host in ('localhost', self.loopback_host.lower())
        if not is_local:
            raise HTTPException(403, 'the Host header must be localhost or a loopback address')

    def check_token(self, request: Request) -> None:
        if not self.token:
            return
        scheme, _, credentials = request.headers.get('authorization', '').partition(' ')
        is_valid = compare_digest(credentials.strip().encode(), self.token.encode())
        if scheme.lower() != 'bearer' or not is_valid:
            message = 'missing or invalid token; send the header "Authorization: Bearer TOKEN"'
            raise HTTPException(401, message, {'WWW-Authenticate': 'Bearer'})

    @contextmanager
    def reserve_queue_slot(self) -> Iterator[None]:
        if self.active_count >= self.queue_size:
            message = f'the queue is full, with {self.queue_size} requests; try again'
            raise HTTPException(503, message, {'Retry-After': '1'})
        self.active_count += 1
        try:
            yield
        finally:
            self.active_count -= 1


class _InMemoryParser(MultiPartParser):
    # By default, Starlette spools a file of more than 1 MiB to disk.
    spool_max_size = MAX_UPLOAD_BYTES
    has_closing_delimiter = False

    @override
    def on_part_begin(self) -> None:
        if len(self.items) >= _MAX_FIELD_COUNT:
            message = f'the form exceeds {_MAX_FIELD_COUNT:,} fields'
            raise HTTPException(422, f'{message}; the limit is {MAX_TEXT_COUNT} texts')
        super().on_part_begin()

    @override
    def on_end(self) -> None:
        self.has_closing_delimiter = True

    @override
    async def parse(self) -> FormData:
        fields = await super().parse()
        if not self.has_closing_delimiter:  # Starlette would silently drop the last field.
            await fields.close()
            raise MultiPartException('the multipart closing delimiter is missing')
        return fields


class _UploadRequest(Request):
    """A request whose form is parsed in memory, with a size limit and a timeout."""

    @override
    async def form(self) -> FormData:  # type: ignore[override]
        parser = _InMemoryParser(
            self.headers, self._stream_limited(), max_part_size=MAX_UPLOAD_BYTES
        )
        try:
            # A stalled client would otherwise hold its queue slot indefinitely.
            async with asyncio.timeout(UPLOAD_TIMEOUT_SECONDS):
                fields = await parser.parse()
        except TimeoutError:
            message = f'the upload took longer than {UPLOAD_TIMEOUT_SECONDS} seconds'
            raise HTTPException(408, message) from None
        except MultiPartException as error:
            raise HTTPException(400, f'the form cannot be parsed: {error.message}') from None
        except ClientDisconnect:
            raise HTTPException(400, 'the client disconnected during the upload') from None
        # FastAPI would keep the last of repeated values, and treat an empty one as omitted.
        for name in ('photo', 'threshold'):
            if len(fields.getlist(name)) > 1 or fields.get(name) == '':
                await fields.close()
                raise HTTPException(422, _FIELD_REQUIREMENTS[name])
        return fields

    async def _stream_limited(self) -> AsyncGenerator[bytes, None]:
        byte_count = 0
        async for chunk in self.stream():
            byte_count += len(chunk)
            _check_body_size(byte_count)
            yield chunk


def _check_body_size(byte_count: int) -> None:
    if byte_count > MAX_UPLOAD_BYTES:
        message = f'the request exceeds {MAX_UPLOAD_MEBIBYTES} MiB; send a smaller image'
        raise HTTPException(413, message)


def _check_text_limits(texts: list[str]) -> None:
    if len(texts) > MAX_TEXT_COUNT:
        raise InputError(f'there are {len(texts)} texts; the limit is {MAX_TEXT_COUNT}')
    if sum(map(len, texts)) > MAX_TOTAL_TEXT_LENGTH:
        raise InputError(f'the texts exceed {MAX_TOTAL_TEXT_LENGTH:,} characters in total')


async def _handle_input_error(_: Request, error: InputError) -> JSONResponse:
    return JSONResponse({'detail': str(error)}, 422)


async def _handle_validation_error(_: Request, error: RequestValidationError) -> JSONResponse:
    """Report one field as a string, instead of FastAPI's list of errors."""
    names = [item['loc'][1] for item in error.errors() if len(item['loc']) > 1] or ['photo']
    if unknown_names := [name for name in names if name not in _FIELD_REQUIREMENTS]:
        message = (
            f'unknown field {quote_value(unknown_names[0])}; use {", ".join(_FIELD_REQUIREMENTS)}'
        )
    else:
        message = _FIELD_REQUIREMENTS[names[0]]
    return JSONResponse({'detail': message}, 422)


async def _handle_internal_error(_: Request, error: Exception) -> JSONResponse:
    return JSONResponse({'detail': 'internal server error; see the server log'}, 500)


class _Job(NamedTuple):
    image_bytes: bytes
    records: list[Record]
    threshold: float | None
    future: Future[list[PredictionLine]]


class _InferenceWorker:
    """Runs the model on one thread, in FIFO order, so that the event loop stays responsive.

    Jobs that are already queued are batched. No job is delayed to fill a batch.
    """

    def __init__(self, inferencer: GroundingInferencer, batch_size: int) -> None:
        self._inferencer = inferencer
        self._batch_size = batch_size
        self._queue: deque[_Job] = deque()
        self._queue_lock = Lock()
        self._executor = ThreadPoolExecutor(1, thread_name_prefix='irvg-model')

    async def predict(
        self, image_bytes: bytes, records: list[Record], threshold: float | None
    ) -> list[PredictionLine]:
        """Return one line per record. Cancellation removes the job from the queue.

        Raises InputError if `image_bytes` cannot be decoded.
        """
        job = _Job(image_bytes, records, threshold, Future())
        self._queue.append(job)
        self._executor.submit(self._run_next_batch)
        try:
            lines = await asyncio.wrap_future(job.future)
        except asyncio.CancelledError:
            with self._queue_lock, suppress(ValueError):  # A running job has left the queue.
                self._queue.remove(job)
            raise
        for line in lines:
            if 'error' in line:
                raise InputError(line['error'])
        return lines

    def _run_next_batch(self) -> None:
        with self._queue_lock:
            jobs = list(islice(self._pop_same_threshold_jobs(), self._batch_size))
        if not jobs:  # The job that submitted this call was cancelled, or in an earlier batch.
            return
        try:
            job_lines = self._run_model(jobs)
        except Exception as error:  # Such as out of memory. Every future must be resolved.
            for job in jobs:
                job.future.set_exception(error)
        else:
            for job, lines in zip(jobs, job_lines, strict=True):
                job.future.set_result(lines)

    def _pop_same_threshold_jobs(self) -> Iterator[_Job]:
        threshold = self._queue[0].threshold if self._queue else None
        while self._queue and self._queue[0].threshold == threshold:
            job = self._queue.popleft()
            if job.future.set_running_or_notify_cancel():
                yield job

    def _run_model(self, jobs: list[_Job]) -> list[list[PredictionLine]]:
        line_indices = count()
        requests = [
            ImageRequest(job.image_bytes, job.records, list(islice(line_indices, len(job.records))))
            for job in jobs
        ]
        options = InferenceOptions(batch_size=len(jobs), threshold=jobs[0].threshold)
        lines = [result.line for result in self._inferencer.run_requests(requests, options)]
        return [[lines[index] for index in request.indices] for request in requests]
