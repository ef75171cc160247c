"""Reaches a daemon by that daemon's own settings."""

import ssl

from fabricwatch.config import RunConfig, Tls, split_address
from fabricwatch.serving.access import load_certificate, read_token
from fabricwatch.top.client import Client


def _trust(tls: Tls) -> ssl.SSLContext:
    context = ssl.create_default_context()
    # The daemon's own certificate is trusted as it is, whoever signed it.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    load_certificate(context, Tls(ca_file=tls.cert_file), "run.tls")
    if tls.ca_file:  # the daemon then asks for a certificate
        load_certificate(context, tls, "run.tls")
    return context


def client_for(url: str | None, run: RunConfig) -> Client:
    if url is None:
        host, port = split_address(run.listen)
        host = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        host = f"[{host}]" if ":" in host else host
        url = f"{'https' if run.tls.cert_file else 'http'}://{host}:{port}"
    token = read_token(run.token, "run.token") if run.token else None
    return Client(url, token, _trust(run.tls) if url.lower().startswith("https://") else None)
