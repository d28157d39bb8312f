"""The alerts under promtool; and the scrape job, dashboard and autoscaler's query under a real Prometheus."""

import contextlib
import copy
import json
import math
import re
import subprocess
import urllib.parse
import urllib.request
from pathlib import Path

import pytest
import tritonclient.grpc as triton
import yaml
from harness import PATIENCE
from server.calls import arguments, f32, fails, i64, infer
from server.folders import write_model
from server.programs import Counter, Fragile
from text.calls import GREEDY, complete, inputs
from text.folders import write_random, write_scripted
from tools import ENVIRONMENTS, promtool, tools

from deploy.cluster import DEPLOY
from deploy.daemons import Daemon, reserve_port
from deploy.node import POD_IP, Pod, containers

MONITORING = DEPLOY / "monitoring"
CASES = Path(__file__).with_name("alert_cases.yaml")
RULES = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"][0]["rules"]
DASHBOARD = json.loads((MONITORING / "dashboard.json").read_text())
PANELS = [panel for panel in DASHBOARD["panels"] if panel["type"] != "row"]

_HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Prometheus(Daemon):
    """With the shipped configuration, but outside the cluster and in more of a hurry."""

    def __init__(self, folder, kubeconfig):
        config = yaml.safe_load((MONITORING / "prometheus.yaml").read_text())
        config["global"] = {"evaluation_interval": "1s"}
        config["rule_files"] = [str(MONITORING / name) for name in config["rule_files"]]
        (job,) = config["scrape_configs"]
        job["scrape_interval"] = "1s"
        job["kubernetes_sd_configs"][0]["kubeconfig_file"] = str(kubeconfig)
        (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        self._address = f"127.0.0.1:{reserve_port()}"
        program = tools(*ENVIRONMENTS["prometheus"]) / "prometheus"
        super().__init__([program, f"--web.listen-address={self._address}"], folder / "log")

    def query(self, expression):
        """Each series' labels and value."""
        url = f"http://{self._address}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"
        with _HTTP.open(url, timeout=PATIENCE) as response:
            return [
                (item["metric"], float(item["value"][1])) for item in json.load(response)["data"]["result"]
            ]

    def wait_for(self, expression):
        def look():
            with contextlib.suppress(OSError):
                return self.query(expression)

        return self.wait_until(look, expression)


def launch(cluster, node, name):
    """Tells the API server, as a kubelet would, that a pod of `deploy/NAME` runs here."""
    template = copy.deepcopy(cluster.pods(name)[0])
    (models,) = (volume for volume in template["spec"]["volumes"] if volume["name"] == "models")
    models["persistentVolumeClaim"]["claimName"] = "monitored"
    pod, spec = Pod(node, template), copy.deepcopy(template["spec"])
    for port in containers({"spec": spec})[0]["ports"]:
        port["containerPort"] = pod.ports[port["containerPort"]]
    assert cluster.add_pod("monitored", name, spec).returncode == 0
    status = json.dumps({"status": {"phase": "Running", "podIP": POD_IP}})
    cluster.kubectl("patch", "-n", "monitored", f"pod/{name}", "--subresource=status", "--patch", status)
    return pod


@pytest.fixture(scope="module")
def prometheus(cluster, node, tmp_path_factory):
    """It has watched a replica and a sidecar, while the replica answered, failed and refused requests."""
    models = tmp_path_factory.mktemp("models")
    write_model(models / "fragile", Fragile(), max_sequences=1)
    write_model(models / "counter", Counter())
    write_random(models / "text")
    write_scripted(models / "long")
    node.provide("monitored", models)
    cluster.add_namespace("monitored")
    replica, sidecar = (launch(cluster, node, name) for name in ("standalone", "sidecar"))
    with (
        Prometheus(tmp_path_factory.mktemp("prometheus"), cluster.kubeconfig) as prometheus,
        replica.server.running(),
        sidecar.server.running(),
        triton.InferenceServerClient(replica.address(8001)) as client,
    ):
        prometheus.wait_for("count(stepserve_kv_capacity_tokens{model='text'} > 0) == 2")
        complete(client, "text", "Hello", {**GREEDY, "max_tokens": 5})
        with fails("INTERNAL"):
            infer(client, "fragile", {"poison": i64([13])})
        infer(client, "fragile", {"poison": i64([0])}, sequence_id=1, sequence_start=True)
        with fails("UNAVAILABLE"):
            infer(client, "fragile", {"poison": i64([0])}, sequence_id=2, sequence_start=True)
        prometheus.wait_for('stepserve_requests_total{outcome="unavailable"}')
        prometheus.replica_address = replica.address(8001)
        yield prometheus


@pytest.mark.parametrize(
    "args",
    [("check", "rules", MONITORING / "alerts.yaml"), ("test", "rules", CASES)],
    ids=lambda a: a[0],
)
def test_promtool_checks_and_tests_the_alerts(args):
    done = subprocess.run([promtool(), *args], capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_alert_has_a_case_that_fires_and_one_that_does_not():
    cases = [case for test in yaml.safe_load(CASES.read_text())["tests"] for case in test["alert_rule_test"]]
    covered = {(case["alertname"], "exp_alerts" in case) for case in cases}
    assert covered == {(rule["alert"], fires) for rule in RULES for fires in (False, True)}


def test_prometheus_finds_and_scrapes_both_a_replica_and_a_sidecar(prometheus):
    targets = sorted((labels["namespace"], labels["pod"]) for labels, _ in prometheus.query("up"))
    assert targets == [("monitored", "sidecar"), ("monitored", "standalone")]
    tokens = prometheus.wait_for("stepserve_generated_tokens_total > 0")
    assert [(labels["pod"], labels["model"], value) for labels, value in tokens] == [
        ("standalone", "text", 5)
    ]


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule["alert"])
def test_alerts_read_series_that_exist(prometheus, rule):
    selectors = re.findall(r"\b(?:stepserve_\w+|up\b)(?:\{.*?\})?", rule["expr"])
    assert selectors
    for selector in selectors:
        assert prometheus.query(f"last_over_time({selector}[5m])"), selector


@pytest.mark.parametrize("panel", PANELS, ids=lambda panel: panel["title"])
def test_every_query_of_the_dashboard_draws_something(prometheus, panel):
    assert panel["targets"]
    for target in panel["targets"]:
        expression = target["expr"].replace("$__rate_interval", "5m")
        for variable in DASHBOARD["templating"]["list"][1:]:
            expression = expression.replace(f"${variable['name']}", variable["allValue"])
        series = prometheus.wait_for(expression)
        assert any(math.isfinite(value) for _, value in series), expression
        assert set(re.findall(r"\{\{(\w+)\}\}", target["legendFormat"])) == set(series[0][0])


def test_the_dashboards_menus_are_filled(prometheus):
    for variable in DASHBOARD["templating"]["list"][1:]:
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        assert label in prometheus.wait_for(re.sub(r"\$\w+", ".*", selector))[0][0]


def load_query(cluster, prometheus, window):
    """What prometheus-adapter would ask for the replica, over a shorter time, and the autoscaler's target."""
    (rule,) = yaml.safe_load((MONITORING / "adapter.yaml").read_text())["rules"]["custom"]
    (metric,) = cluster.get("standalone", "horizontalpodautoscalers")[0]["spec"]["metrics"]
    (series,) = {labels["__name__"] for labels, _ in prometheus.wait_for(rule["seriesQuery"])}
    assert re.sub(rule["name"]["matches"], rule["name"]["as"], series) == metric["pods"]["metric"]["name"]
    blanks = {"Series": series, "LabelMatchers": 'namespace="monitored",pod="standalone"', "GroupBy": "pod"}
    expression = re.sub(r"<<\.(\w+)>>", lambda match: blanks[match[1]], rule["metricsQuery"])
    target = int(metric["pods"]["target"]["averageValue"].removesuffix("m")) / 1000
    return expression.replace("[1m]", f"[{window}]"), target


def text_streams(client):
    for index in range(32):
        client.async_stream_infer("long", inputs(f"{index}", {**GREEDY, "max_tokens": 30_000}))


def rollouts(client):
    for _ in range(4):
        client.async_stream_infer("counter", **arguments({"add": f32([[1, 1]])}, steps=10**7, every=10**7))


@pytest.mark.parametrize("begin", [text_streams, rollouts], ids=lambda begin: begin.__name__)
def test_one_signal_asks_for_replicas_under_either_kind_of_load_and_not_when_idle(cluster, prometheus, begin):
    expression, target = load_query(cluster, prometheus, "4s")
    prometheus.wait_for(f"({expression}) < {target}")
    with triton.InferenceServerClient(prometheus.replica_address) as client:
        client.start_stream(lambda result, error: None)
        begin(client)
        nobody_waits = "sum by (pod) (max_over_time(stepserve_requests_waiting[4s])) == 0"
        busy = prometheus.wait_for(f"({expression}) > {target} and {nobody_waits}")
        client.stop_stream(cancel_requests=True)
    assert [labels for labels, _ in busy] == [{"pod": "standalone"}]
