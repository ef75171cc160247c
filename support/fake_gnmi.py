"""A switch's gNMI server on loopback, built on the published definitions."""

import contextlib
import json
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
from pygnmi.spec.v080 import gnmi_pb2

SYNC = gnmi_pb2.SubscribeResponse(sync_response=True).SerializeToString()


def path(text):
    elements = re.findall(r"([^/\[]+)((?:\[[^\]]*\])*)", text)
    return {
        "elem": [{"name": name, "key": dict(re.findall(r"\[(.*?)=(.*?)\]", keys))} for name, keys in elements]
    }


def response(prefix, values):
    def typed(value):
        if isinstance(value, dict):
            return {"json_ietf_val": json.dumps(value).encode()}
        return {{int: "uint_val", str: "string_val", bytes: "json_val"}[type(value)]: value}

    updates = [{"path": path(leaf), "val": typed(value)} for leaf, value in values.items()]
    notification = {"timestamp": 10**18, "prefix": path(prefix), "update": updates}
    return gnmi_pb2.SubscribeResponse(update=notification).SerializeToString()


def _end_with(requests, over):
    with contextlib.suppress(grpc.RpcError):
        next(requests, None)
    over.set()


class FakeSwitch:
    """``answer(path)`` gives one sample's messages for a path without its keys, or None to reject it."""

    def __init__(
        self,
        answer,
        *,
        port=0,
        tls=None,
        password=None,
        encodings=("PROTO", "JSON_IETF"),
        needs_open_side=False,
    ):
        self.answer, self.requests = answer, []
        self._password, self._encodings = password, encodings
        self._needs_open_side = needs_open_side
        handler = grpc.stream_stream_rpc_method_handler(self._subscribe, gnmi_pb2.SubscribeRequest.FromString)
        service = grpc.method_handlers_generic_handler("gnmi.gNMI", {"Subscribe": handler})
        self._server = grpc.server(ThreadPoolExecutor(8), [service])
        address = f"127.0.0.1:{port}"
        self.port = (
            self._server.add_secure_port(address, tls) if tls else self._server.add_insecure_port(address)
        )
        self._server.start()

    def stop(self):
        self._server.stop(0).wait()

    def _subscribe(self, requests, context):
        given = dict(context.invocation_metadata())
        if self._password and (given.get("username"), given.get("password")) != ("reader", self._password):
            context.abort(grpc.StatusCode.UNAUTHENTICATED, f"{given.get('password')} is wrong")
        if (first := next(requests, None)) is None:
            return
        self.requests.append(asked := first.subscribe)
        if gnmi_pb2.Encoding.Name(asked.encoding) not in self._encodings:
            context.abort(grpc.StatusCode.UNIMPLEMENTED, "unsupported encoding")
        paths = ["/".join(element.name for element in s.path.elem) for s in asked.subscription]
        over, synced, due = threading.Event(), False, time.monotonic()
        context.add_callback(over.set)
        if self._needs_open_side:
            threading.Thread(target=_end_with, args=(requests, over), daemon=True).start()
        while not over.is_set():
            answers = [self.answer(name) for name in paths]
            if None in answers:
                context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"no such path for {given.get('password')}")
            for messages in answers:
                yield from messages
            if not synced:
                synced = True
                yield SYNC
            due += asked.subscription[0].sample_interval / 1e9 or 3600
            over.wait(due - time.monotonic())
