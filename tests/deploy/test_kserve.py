"""An `oci://` model: KServe adds a container that holds it, and links /mnt/models into that one's root."""

import re

import yaml
from harness import BINARY, ROOT, environment
from server.folders import write_model
from server.programs import Counter

from deploy.daemons import Daemon

IDS = ("runAsUser", "runAsGroup")


def test_the_server_and_the_models_container_get_the_same_user_and_group():
    """Linux lets no one else follow the link. A container's own ids override the pod's."""
    (container,) = yaml.safe_load((ROOT / "deploy/kserve/runtime.yaml").read_text())["spec"]["containers"]
    blocks = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/kubernetes.md").read_text(), re.DOTALL)
    (service,) = (yaml.safe_load(block) for block in blocks if "oci://" in block)
    pod = service["spec"]["predictor"]["securityContext"]
    server = pod | container["securityContext"]
    assert [server[key] for key in IDS] == [pod[key] for key in IDS]
    # Without the pod's ids, `runAsNonRoot` needs a number in the image.
    assert re.search(r"^USER [1-9]\d*:\d+$", (ROOT / "deploy/Containerfile").read_text(), re.MULTILINE)


def test_the_server_waits_for_a_link_that_is_made_after_it_starts(tmp_path):
    model, link = write_model(tmp_path / "image", Counter()), tmp_path / "models"
    command = [BINARY, "serve", link, "--listen=127.0.0.1:0", "--metrics=127.0.0.1:0", "--log-format=json"]
    with (
        Daemon(command, tmp_path / "log", env=environment({"MODEL_INIT_MODE": "async"})) as server,
        Daemon(["sleep", "infinity"], tmp_path / "other", env=environment()) as other,
    ):
        server.wait_until(lambda: "waiting for the model" in server.log_tail(), "the wait")
        link.symlink_to(f"/proc/{other.process.pid}/root{model}")
        server.wait_until(lambda: '"message":"ready"' in server.log_tail(), "the model")
