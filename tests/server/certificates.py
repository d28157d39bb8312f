"""A throwaway authority, and the PEM files that it issues."""

import ssl

import grpc
import trustme
from transports import over_http


class Authority:
    """Writes `ca.pem`, `server.pem`, `server.key`, `client.pem` and `client.key` into `folder`."""

    def __init__(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        authority = trustme.CA()
        self.ca = folder / "ca.pem"
        authority.cert_pem.write_to_path(self.ca)
        for role, names in (("server", ["127.0.0.1", "localhost"]), ("client", ["client.test"])):
            issued = authority.issue_cert(*names)
            issued.cert_chain_pems[0].write_to_path(folder / f"{role}.pem")
            issued.private_key_pem.write_to_path(folder / f"{role}.key")
        self.server_cert, self.server_key = folder / "server.pem", folder / "server.key"
        self.client_cert, self.client_key = folder / "client.pem", folder / "client.key"
        self.tls_flags = ["--tls-cert", self.server_cert, "--tls-key", self.server_key]
        self.mutual_tls_flags = [*self.tls_flags, "--tls-client-ca", self.ca]

    def trust(self, as_client_of=None):
        """Channel credentials that trust this authority, with a client certificate from `as_client_of`."""
        if over_http():
            return self.context(as_client_of)
        identity = (as_client_of.client_key, as_client_of.client_cert) if as_client_of else ()
        return grpc.ssl_channel_credentials(*(path.read_bytes() for path in (self.ca, *identity)))

    def context(self, as_client_of=None):
        """The same for an HTTP client."""
        context = ssl.create_default_context(cafile=self.ca)
        if as_client_of:
            context.load_cert_chain(as_client_of.client_cert, as_client_of.client_key)
        return context
