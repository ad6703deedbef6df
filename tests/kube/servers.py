"""Local stand-ins for an API server with TLS, and for the proxies in front of one."""

import json
import select
import socket
import socketserver
import ssl
import threading
from contextlib import asynccontextmanager, contextmanager
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import msgspec
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from gpuslice.kube.api import Api
from gpuslice.kube.kubeconfig import Cluster, Context, User
from tests.builders import kube_node, node

SERVER_NAME = "api.test"


@asynccontextmanager
async def api_at(url, **user):
    api = Api(Context(Cluster(str(url)), User(**user)))
    try:
        yield api
    finally:
        await api.close()


def certificate(name):
    """One that signs itself, and its key, in PEM."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    made = x509.CertificateBuilder(
        subject, subject, key.public_key(), 1, now - timedelta(1), now + timedelta(1)
    ).add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), critical=False)
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    return (
        made.sign(key, hashes.SHA256()).public_bytes(pem).decode(),
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain).decode(),
    )


class _ApiHandler(BaseHTTPRequestHandler):
    """It has one node, and lets in its `token` or its `client`'s certificate."""

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.asked.append(self.headers)
        path = self.path.partition("?")[0]
        if self.server.busy:
            self.server.busy -= 1
            return self._reply(429, {"message": "too many requests"}, {"Retry-After": "0"})
        by_token = self.headers["Authorization"] == f"Bearer {self.server.token}"
        if not (by_token or self.connection.getpeercert()):
            return self._reply(401, {"message": "Unauthorized"})
        if "watch=" in self.path:
            return self.server.over.wait()
        if path == "/version":
            return self._reply(200, {"gitVersion": "v1.34.3"})
        if self.command == "GET" and not path.endswith("s"):
            return self._reply(404, {"message": "not found"})
        items = [kube_node(node(16000, name="only-node"))] if path.endswith("/nodes") else []
        return self._reply(200, {"metadata": {}, "items": items})

    do_POST = do_PATCH = do_GET

    def _reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(msgspec.json.encode(body))

    def log_message(self, *_):
        pass


@contextmanager
def _serving(server):
    server.asked, server.over, server.daemon_threads = [], threading.Event(), True
    server.handle_error = lambda *_: None  # clients hang up on purpose
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    with server:
        yield server
        server.over.set()
        server.shutdown()


def api_server(folder):
    server = ThreadingHTTPServer(("127.0.0.1", 0), _ApiHandler)
    server.token, server.busy, server.client = "good", 0, certificate("user")
    own, key = certificate(SERVER_NAME)
    (folder / "ca.crt").write_text(own)
    (folder / "server.pem").write_text(own + key)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(folder / "server.pem")
    tls.load_verify_locations(cadata=server.client[0])
    tls.verify_mode = ssl.CERT_OPTIONAL
    server.socket = tls.wrap_socket(server.socket, server_side=True)
    return _serving(server)


class _ProxyHandler(socketserver.BaseRequestHandler):
    """HTTP's CONNECT or SOCKS 5. It notes whom it is asked for, and leads to a port or refuses."""

    def handle(self):
        client = self.request
        if self.server.target is None:
            client.recv(4096)
            client.sendall(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n")
            return
        if (first := client.recv(4096))[0] == 5:
            client.sendall(b"\5\0")
            self.server.asked.append(client.recv(4096)[5:-2].decode())
            client.sendall(b"\5\0\0\1" + bytes(6))
        else:
            self.server.asked.append(first.split()[1].decode().rpartition(":")[0])
            client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        with socket.create_connection(("127.0.0.1", self.server.target)) as far:
            other = {client: far, far: client}
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(65536):
                other[ready].sendall(data)


def proxy_to(port):
    server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), _ProxyHandler)
    server.target = port
    return _serving(server)


def write_kubeconfig(path, **parts):
    """Each of `cluster`, `user` and `context` is named x."""
    config = {f"{kind}s": [{"name": "x", kind: fields}] for kind, fields in parts.items()}
    path.write_text(json.dumps(config | ({"current-context": "x"} if "context" in parts else {})))
    return str(path)
