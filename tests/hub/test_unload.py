"""An unload that comes while its model is being downloaded."""

from harness import wait_until


def test_a_download_does_not_undo_an_unload_or_fail_the_start(hub):
    hub.transfer_lock.acquire()
    with hub.server(wait=False, args=["--admin"]) as server:
        client = server.client()
        try:
            wait_until(lambda: hub.requests, "the download")
            client.unload_model("tiny")
        finally:
            hub.transfer_lock.release()
        server.wait_for_log("ready")
        assert not client.is_model_ready("tiny")
        client.load_model("tiny")
        assert client.is_model_ready("tiny")
