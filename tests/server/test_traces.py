"""Spans reach a collector over OTLP, read back with OpenTelemetry's own messages."""

import contextlib
import http.server
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from harness import Server
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status
from transports import both_transports

from server.calls import assert_names, f32, fails, infer
from server.folders import write_model
from server.programs import Counter
from server.refusals import refusal

ONE = {"add": f32([[1, 1]])}
TRACE, PARENT = "ab" * 16, "cd" * 8


@pytest.fixture(scope="module")
def model(folder):
    return write_model(folder / "counter", Counter())


@contextlib.contextmanager
def http_collector(received):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            if self.path == "/v1/traces":
                received.append(
                    (self.headers["x-team"], trace_service_pb2.ExportTraceServiceRequest.FromString(body))
                )
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as collector:
        threading.Thread(target=collector.serve_forever, args=[0.01]).start()
        try:
            yield collector.server_port
        finally:
            collector.shutdown()


@contextlib.contextmanager
def grpc_collector(received):
    class Service(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, request, context):
            received.append((dict(context.invocation_metadata()).get("x-team"), request))
            return trace_service_pb2.ExportTraceServiceResponse()

    collector = grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Service(), collector)
    port = collector.add_insecure_port("127.0.0.1:0")
    collector.start()
    try:
        yield port
    finally:
        collector.stop(None)


def strings(attributes):
    return {attribute.key: attribute.value.string_value for attribute in attributes}


def exported(model, collector, **variables):
    """What the collector has once the server has answered three requests and drained."""
    received = []
    with collector(received) as port:
        env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}",
            "OTEL_EXPORTER_OTLP_HEADERS": "x-team=forecasts",
            **variables,
        }
        with Server(model, env=env) as server:
            client = server.client()
            infer(
                client, "counter", ONE, request_id="child", headers={"traceparent": f"00-{TRACE}-{PARENT}-01"}
            )
            infer(
                client,
                "counter",
                ONE,
                request_id="unsampled",
                headers={"traceparent": f"00-{TRACE}-{PARENT}-00"},
            )
            with fails("INVALID_ARGUMENT"):
                infer(client, "counter", request_id="failure")
            server.terminate()
            assert server.wait_for_exit() == 0
    return received


@both_transports
@pytest.mark.parametrize(
    ("collector", "variables", "service"),
    [
        (http_collector, {}, "stepserve"),
        (grpc_collector, {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc", "OTEL_SERVICE_NAME": "named"}, "named"),
    ],
    ids=["http", "grpc"],
)
def test_each_sampled_request_is_a_span_in_its_callers_trace(model, collector, variables, service):
    received = exported(model, collector, **variables)
    assert {team for team, _ in received} == {"forecasts"}
    resources = [resource for _, request in received for resource in request.resource_spans]
    assert {strings(resource.resource.attributes)["service.name"] for resource in resources} == {service}
    spans = [span for resource in resources for scope in resource.scope_spans for span in scope.spans]
    assert [strings(span.attributes)["id"] for span in spans] == ["child", "failure"]
    child, failure = spans
    assert (child.trace_id.hex(), child.parent_span_id.hex()) == (TRACE, PARENT)
    assert (child.kind, strings(child.attributes)["model"]) == (Span.SPAN_KIND_SERVER, "counter")
    assert (child.status.code, failure.status.code) == (Status.STATUS_CODE_UNSET, Status.STATUS_CODE_ERROR)
    assert_names(failure.status.message, "add")


@pytest.mark.parametrize(
    ("attributes", "name", "expected"),
    [
        ("service.namespace=shop", "", {"service.namespace": "shop", "service.name": "stepserve"}),
        ("service.name=a, service.version=7", "", {"service.name": "a", "service.version": "7"}),
        ("service.name=a", "b", {"service.name": "b", "telemetry.sdk.language": "rust"}),
        ("team%3Dname=a%2C%20b+c", "", {"team=name": "a, b+c"}),
    ],
)
def test_resource_attributes_are_read_as_the_specification_says(model, attributes, name, expected):
    received = exported(model, http_collector, OTEL_RESOURCE_ATTRIBUTES=attributes, OTEL_SERVICE_NAME=name)
    found = strings(received[0][1].resource_spans[0].resource.attributes)
    assert {key: found.get(key) for key in expected} == expected
    assert found["service.version"]


@pytest.mark.parametrize("off", [{"OTEL_SDK_DISABLED": "true"}, {"OTEL_TRACES_EXPORTER": "none"}], ids=str)
def test_standard_switches_turn_export_off(model, off):
    assert exported(model, http_collector, **off) == []


def test_collector_that_never_answers_holds_up_neither_requests_nor_the_exit(model):
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{deaf.getsockname()[1]}",
            "OTEL_EXPORTER_OTLP_TIMEOUT": 3_600_000,
            "OTEL_BSP_SCHEDULE_DELAY": 1,
        }
        with Server(model, env=env) as server:
            for _ in range(20):
                infer(server.client(), "counter", ONE)
            server.terminate()
            assert server.wait_for_exit() == 0


def test_unknown_protocol_stops_start_up(model):
    env = {"OTEL_TRACES_EXPORTER": "otlp", "OTEL_EXPORTER_OTLP_PROTOCOL": "pigeon"}
    assert_names(refusal(model, env=env), "pigeon", "grpc")
