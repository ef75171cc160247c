"""Starts a pod's fabricwatch container as a plain process, with its volumes in a scratch folder."""

import os
import re

from support.daemon_process import Daemon

FIELDS = {"status.podIP": "127.0.0.1", "spec.nodeName": "node-a", "metadata.namespace": "ml"}


def alone_in_a_container():
    os.getpid = lambda: 1


class Pod:
    """``files`` holds each ConfigMap's and Secret's data, by its name. A path that is not mounted is absent."""

    def __init__(self, root, spec, files):
        self.root, self.spec = root, spec
        self.container = next(
            c for c in (*spec.get("initContainers", ()), *spec["containers"]) if c["name"] == "fabricwatch"
        )
        self.env = {v["name"]: FIELDS[v["valueFrom"]["fieldRef"]["fieldPath"]] for v in self.container["env"]}
        volumes = {volume["name"]: volume for volume in spec["volumes"]}
        for mount in self.container["volumeMounts"]:
            volume, path = volumes[mount["name"]], self.path(mount["mountPath"])
            if volume.get("hostPath", {}).get("type") == "CharDevice":
                path.parent.mkdir(parents=True)
                os.mkfifo(path)
            else:
                path.mkdir(parents=True)
            data = files[volume["configMap"]["name"]] if "configMap" in volume else {}
            if secret := volume.get("secret"):
                data = {item["path"]: files[secret["secretName"]][item["key"]] for item in secret["items"]}
            for name, text in data.items():
                (self.path(mount["mountPath"]) / name).write_text(self._moved(text))
        self.args = [
            re.sub(r"\$\((\w+)\)", lambda m: self.env[m[1]], self._moved(a)) for a in self.container["args"]
        ]

    def path(self, inside):
        return self.root / inside.lstrip("/")

    def _moved(self, text):
        return re.sub(r'(?<=["=])/(?=(etc|var|host)/)', f"{self.root}/", text)

    def daemon(self, *flags):
        """On a free port, after checking that the pod would have listened on the one that it declares."""
        assert self.args[0] == "run"
        assert f"--listen=127.0.0.1:{self.container['ports'][0]['containerPort']}" in self.args
        shares_pids = self.spec.get("hostPID") or self.spec.get("shareProcessNamespace")
        planted = [] if shares_pids else [alone_in_a_container]
        flags = *self.args[1:], "--listen=127.0.0.1:0", *flags
        return Daemon(self.root, *flags, env=self.env, planted=planted, defaults=False)
