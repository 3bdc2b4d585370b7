"""Throw-away authorities, and what a client needs to use them."""

import ssl
from dataclasses import dataclass

import grpc
import trustme


@dataclass
class Tls:
    """A client's files."""

    ca: str
    cert: str | None = None
    key: str | None = None

    def context(self, module=ssl):
        context = module.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(self.ca)
        if self.cert:
            context.load_cert_chain(self.cert, self.key)
        return context

    def channel(self):
        return grpc.ssl_channel_credentials(
            *(file and open(file, "rb").read() for file in (self.ca, self.key, self.cert))
        )

    def curl(self):
        return ["--cacert", self.ca, *(["--cert", self.cert, "--key", self.key] if self.cert else [])]


class Authority:
    """Its files are in `folder`: ca.pem, and server.pem and client.pem with their .key files."""

    def __init__(self, folder, key_type=trustme.KeyType.ECDSA):
        folder.mkdir(exist_ok=True)
        self.folder, root = folder, trustme.CA(key_type=key_type)
        root.cert_pem.write_to_path(folder / "ca.pem")
        signer = root.create_child_ca(key_type=key_type)
        for name in "server", "client":
            issued = signer.issue_cert("127.0.0.1", key_type=key_type)
            (folder / f"{name}.pem").write_bytes(b"".join(each.bytes() for each in issued.cert_chain_pems))
            issued.private_key_pem.write_to_path(folder / f"{name}.key")
        self.stranger = Tls(str(folder / "ca.pem"))
        self.client = Tls(self.stranger.ca, str(folder / "client.pem"), str(folder / "client.key"))
        self.flags = [f"--tls_cert={folder}/server.pem", f"--tls_key={folder}/server.key"]
        self.mutual = [*self.flags, f"--tls_client_ca={folder}/ca.pem"]
