"""HTTP/1.1 requests that behave as gRPC's calls do: they run in the background, and can be cancelled."""

import contextlib
import http.client
import json
import queue
import socket
import threading

import grpc
from grpc import StatusCode
from tritonclient.grpc import service_pb2

from rest.messages import read_body, read_error


class Refusal(Exception):
    """Its arguments are a gRPC code and a message."""


def events(response):
    """The data of each server-sent event."""
    assert response.headers.get_content_type() == "text/event-stream"
    while line := response.readline():
        if line.startswith(b"data: "):
            assert response.readline() == b"\n"
            yield line.removeprefix(b"data: ")
        else:
            assert line.startswith((b":", b"\n")), line


class Call(grpc.RpcError):
    """As in gRPC, a call that fails is its own exception. To cancel one is to close its connection."""

    def __init__(self, channel, deadline):
        self._channel, self._connection, self._response = channel, None, None
        self._lock, self._ended, self._callbacks = threading.Lock(), threading.Event(), []
        self._code = self._details = self._result = self._fault = None
        self._timer = threading.Timer(deadline, self._end, [StatusCode.DEADLINE_EXCEEDED, "out of time"])
        self._timer.daemon = True
        channel.calls.add(self)
        if deadline is not None:
            self._timer.start()

    def __str__(self):
        return f"{self._code}: {self._details}"

    def send(self, method, path, body, headers):
        """Returns the response, of which only the head has been read."""
        while True:
            connection, is_new = self._channel.connection()
            with self._lock:
                if self.done():
                    connection.close()
                    raise self
                self._connection, self._socket = connection, connection.sock
            # A server that refuses a request need not take the rest of it.
            with contextlib.suppress(ConnectionError):
                connection.request(method, path, body, headers)
            try:
                self._response = connection.getresponse()
                return self._response
            except ConnectionError:
                # As other clients do, in case the server closed it while it was idle.
                if is_new:
                    raise
                connection.close()

    def read(self, response):
        """The rest of the response, after which the connection is free for another call."""
        body = response.read()
        with self._lock:
            if self._connection and not response.will_close:
                self._channel.idle.append(self._connection)
            self._connection = None
        return body

    def body(self, response):
        body = self.read(response)
        if response.status != 200:
            raise Refusal(*read_error(response.status, response.headers, body))
        return body

    @contextlib.contextmanager
    def _ending_on_error(self):
        try:
            yield
        except Refusal as refusal:
            self._end(*refusal.args)
        except (OSError, http.client.HTTPException) as error:
            self._end(StatusCode.UNAVAILABLE, f"the connection failed: {error!r}")
        except Exception as error:
            self._end(StatusCode.UNKNOWN, repr(error), fault=error)

    def start(self, exchange):
        """Runs it on another thread, and ends with its result."""

        def run():
            with self._ending_on_error():
                self._result = exchange()
                self._end(StatusCode.OK, "")

        threading.Thread(target=run, daemon=True).start()

    def _end(self, code, details, fault=None):
        with self._lock:
            if self.done():
                return False
            self._code, self._details, self._fault = code, details, fault
            connection, self._connection = self._connection, None
            if connection:
                # This wakes a thread that is reading, which `close` would not.
                with contextlib.suppress(OSError):
                    socket.socket.shutdown(self._socket, socket.SHUT_RDWR)
            self._ended.set()
        self._timer.cancel()
        self._channel.calls.discard(self)
        for opened in filter(None, [connection and self._response, connection]):
            # The thread that was woken may be closing it too.
            with contextlib.suppress(AttributeError, ValueError):
                opened.close()
        for callback in self._callbacks:
            callback(self)
        return True

    def cancel(self):
        return self._end(StatusCode.CANCELLED, "cancelled by the client")

    def add_done_callback(self, callback):
        self._callbacks.append(callback)
        if self.done():
            callback(self)

    def done(self):
        return self._ended.is_set()

    def is_active(self):
        return not self.done()

    def code(self):
        self._ended.wait()
        if self._fault:
            raise self._fault
        return self._code

    def details(self):
        self.code()
        return self._details

    debug_error_string = details

    def exception(self):
        return None if self.code() == StatusCode.OK else self

    def result(self):
        if self.exception():
            raise self
        return self._result


class StreamCall(Call):
    """`ModelStreamInfer` as an `infer_stream` for each request, sent once the one before has been read."""

    def __init__(self, channel, deadline, requests, *, status_errors):
        """Each of `requests` is a message, and the arguments of `send` for it."""
        super().__init__(channel, deadline)
        self._status_errors = status_errors
        self._begun, self._turn = queue.SimpleQueue(), threading.Semaphore(0)
        self.add_done_callback(lambda _: (self._begun.put(None), self._turn.release()))
        self._messages = self._receive()
        threading.Thread(target=self._send_each, args=[requests], daemon=True).start()

    def _send_each(self, requests):
        with self._ending_on_error():
            for message, request in requests:
                self._begun.put((message, self.send(*request)))
                self._turn.acquire()
            self._begun.put(None)

    def _receive(self):
        with self._ending_on_error():
            for message, response in iter(self._begun.get, None):
                try:
                    yield from self._responses(response)
                except Refusal as refusal:
                    if self._status_errors:
                        raise
                    failure = service_pb2.ModelStreamInferResponse(error_message=refusal.args[1])
                    failure.infer_response.id = message.id
                    failure.infer_response.parameters["triton_final_response"].bool_param = True
                    yield failure
                self._turn.release()
            self._end(StatusCode.OK, "")

    def _responses(self, response):
        if response.status != 200:
            self.body(response)
        for data in events(response):
            if "error" in (event := json.loads(data)):
                assert not self.read(response), "an error must be the last event"
                raise Refusal(StatusCode[event["code"].upper()], event["error"])
            yield service_pb2.ModelStreamInferResponse(infer_response=read_body(data))
        self.read(response)

    def __iter__(self):
        return self

    def __next__(self):
        if message := next(self._messages, None):
            return message
        self.result()
        raise StopIteration
