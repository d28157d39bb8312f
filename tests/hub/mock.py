"""A Hugging Face Hub on loopback, which huggingface_hub itself accepts. It also plays a proxy."""

import contextlib
import hashlib
import http.server
import json
import threading
from urllib.parse import parse_qsl, unquote, urlsplit

from harness import Server

REPOSITORY = "org/tiny"
NAME = f"hf:{REPOSITORY}"
COMMIT = "c0" * 20
WEIGHTS = "model.safetensors"


def git_id(contents):
    return hashlib.sha1(b"blob %d\0%b" % (len(contents), contents)).hexdigest()


def flipped(contents):
    """One bit differs, where no parser notices: in a weight, or in the case of a letter."""
    at = next(
        (contents.index(word) for word in (b"float32", b"brief") if word in contents), len(contents) - 4
    )
    return contents[:at] + bytes([contents[at] ^ 0x20]) + contents[at + 1 :]


class Hub(contextlib.ExitStack):
    def __init__(self, files, home):
        super().__init__()
        self.files, self.home = files, home
        self.folder = home / "hub/models--org--tiny"
        self.snapshot = self.folder / "snapshots" / COMMIT
        self.small_etag = git_id
        # The status and headers for a method and a file, or for "*". Each list is used up in order.
        self.refusals = {}
        # By file: what is sent in its place, and after how many bytes each transfer is cut.
        self.substitutes, self.cuts = {}, {}
        self.states_length = True
        # Whoever holds it holds up the transfers.
        self.transfer_lock = threading.Lock()
        # The only token that is accepted, if any, and the answer to a renewal.
        self.token, self.grant = None, None
        self.requests, self.renewals = [], []
        server = self.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler))
        server.hub = self
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        self.callback(server.shutdown)
        self.port = server.server_port
        self.url = f"http://127.0.0.1:{self.port}"
        self.env = {"HF_ENDPOINT": self.url, "HF_HOME": home}

    def etag(self, file):
        contents = self.files[file]
        return (
            hashlib.sha256(contents).hexdigest()
            if file.endswith((WEIGHTS, ".gguf"))
            else self.small_etag(contents)
        )

    def downloads(self):
        """The file and offset of each transfer."""
        return [(file, offset) for method, _, file, offset in self.requests if method == "GET"]

    def server(self, model=NAME, wait=True, args=(), **env):
        args = ["--device", "cpu", "--kv-tokens", 64, *args]
        return Server(model, args=args, env={**self.env, **env}, wait=wait)

    def serve(self, model=NAME, **env):
        """The warnings of a server that has loaded the model."""
        with self.server(model, **env) as server:
            return "\n".join(record["message"] for record in server.log if record["level"] == "WARN")

    def assert_cached(self):
        for file in ("config.json", "tokenizer.json", "chat_template.jinja", WEIGHTS):
            assert (self.snapshot / file).read_bytes() == self.files[file]


class _Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, headers=(), body=b""):
        self.send_response(status)
        for name, value in {"content-length": len(body), **dict(headers)}.items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            with contextlib.suppress(ConnectionError):
                self.wfile.write(body)

    def do_CONNECT(self):
        """The tunnel leads nowhere: this server answers what comes through it."""
        self.answer(200, {"content-length": None})
        self.close_connection = False

    def do_POST(self):
        hub = self.server.hub
        form = dict(parse_qsl(self.rfile.read(int(self.headers["content-length"])).decode()))
        hub.renewals.append((self.path, form))
        self.answer(400 if "error" in hub.grant else 200, body=json.dumps(hub.grant).encode())

    def do_GET(self):
        hub, path = self.server.hub, urlsplit(self.path).path
        if path.startswith("/api/"):
            return self.answer(200, body=json.dumps(self.listing(path)).encode())
        repository, _, rest = path[1:].partition("/resolve/")
        revision, _, file = rest.partition("/")
        offset = int(self.headers.get("range", "bytes=0-")[6:-1])
        hub.requests.append((self.command, unquote(revision), file, offset))
        if refusals := hub.refusals.get((self.command, file)) or hub.refusals.get("*"):
            return self.answer(*refusals.pop(0))
        if repository != REPOSITORY or (hub.token and self.headers["authorization"] != f"Bearer {hub.token}"):
            return self.answer(401, {"x-error-code": "RepoNotFound"})
        if file not in hub.files:
            return self.answer(404, {"x-error-code": "EntryNotFound", "x-repo-commit": COMMIT})
        with hub.transfer_lock:
            body = hub.substitutes.get(file, hub.files[file])[offset:]
        headers = {"x-repo-commit": COMMIT, "etag": f'"{hub.etag(file)}"'}
        headers["content-length"] = len(body) if hub.states_length or self.command == "HEAD" else None
        self.answer(206 if offset else 200, headers, body[: hub.cuts.get(file)])

    do_HEAD = do_GET

    def listing(self, path):
        hub = self.server.hub
        if "/tree/" not in path:
            return {"id": REPOSITORY, "sha": COMMIT, "siblings": [{"rfilename": file} for file in hub.files]}
        entries = {
            file: {"type": "file", "path": file, "size": len(contents), "oid": git_id(contents)}
            for file, contents in hub.files.items()
        }
        large = {"oid": hub.etag(WEIGHTS), "size": len(hub.files[WEIGHTS]), "pointerSize": 130}
        entries[WEIGHTS] |= {"oid": git_id(b"a pointer"), "lfs": large}
        return list(entries.values())
