import json
import os
import re
import shutil
import ssl
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import pytest
import yaml

from fabricwatch import __version__
from fabricwatch.config import Config, load_config
from fabricwatch.promql.rules import render_rules
from support.fake_job import FakeJob
from support.fake_sysfs import FakeSysfs
from support.services import DEADLINE, free_port, program
from tests.deploy.kubelet import Pod

pytestmark = pytest.mark.real_service

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy/helm/fabricwatch"
GRANTED = {"hostNetwork": True, "hostPID": True, "podLogs": ["ml"]}
GUARDED = {"tokenSecret": "the-token", "tlsSecret": "the-tls", "serverName": "fabricwatch.example"}
SECRETS = {"the-token": {"token": "sesame\n"}, "the-tls": dict.fromkeys(["tls.crt", "tls.key", "ca.crt"], "")}
EVERYTHING = {
    "image": {"repository": "image", "tag": 7, "pullSecrets": ["pull"]},
    "access": GRANTED,
    "endpoint": GUARDED | {"port": 19478, "serveEvidence": True},
    "settings": {
        "version": 1, "stall": {"floor": 7.5, "startup_steps": 20}, "fleet": {"interval": 2},
        "run": {"logs": ["/var/nccl/**/*.log"], "exclude_devices": ["mlx5_9"]},
    },
    "daemonSet": {
        "runAsUser": 0, "nodeSelector": {"gpu": "true"}, "priorityClassName": "high", "podAnnotations": {"a": "b"},
        "extraVolumes": [{"name": "nccl", "hostPath": {"path": "/scratch"}}],
        "extraVolumeMounts": [{"name": "nccl", "mountPath": "/var/nccl", "readOnly": True}],
    },
    "watcher": {"prometheus": "https://127.0.0.1:9090", "tokenSecret": "the-token", "caSecret": "the-tls", "replicas": 2},
    "podMonitor": {"labels": {"release": "prom"}, "sidecarNamespaces": ["ml"]},
}  # fmt: skip
OFF = {"enabled": False}
COMBINATIONS = {
    "defaults": ({}, {"DaemonSet", "PodMonitor", "PrometheusRule"}),
    "everything": (EVERYTHING, {"DaemonSet", "Deployment", "PodMonitor", "PrometheusRule"}),
    "no operator": ({"access": GRANTED, "podMonitor": OFF, "prometheusRule": OFF}, {"DaemonSet"}),
    "watcher only": ({"daemonSet": OFF, "watcher": {"prometheus": "http://127.0.0.1:9090"}}, {"Deployment", "PodMonitor", "PrometheusRule"}),
}  # fmt: skip


def pod_of(objects, kind, folder, secrets=SECRETS):
    settings = {objects["ConfigMap"]["metadata"]["name"]: objects["ConfigMap"]["data"]}
    return Pod(folder / kind, objects[kind]["spec"]["template"]["spec"], settings | secrets)


def settings_of(pod):
    return load_config(Path(next(arg for arg in pod.args if arg.startswith("--config=")).partition("=")[2]))


@pytest.mark.parametrize(("values", "kinds"), COMBINATIONS.values(), ids=COMBINATIONS)
def test_every_pod_is_confined_scraped_and_has_valid_settings(helm, render, tmp_path, values, kinds):
    linted = helm("lint", values, "--strict")
    assert linted.returncode == 0, linted.stdout
    objects = render(values)
    assert {item["kind"] for item in objects.values()} == kinds | {"ConfigMap"}
    for kind in kinds & {"DaemonSet", "Deployment"}:
        pod, labels = pod_of(objects, kind, tmp_path), objects[kind]["spec"]["template"]["metadata"]["labels"]
        assert bool(settings_of(pod).run.prometheus) == (kind == "Deployment")
        assert pod.container["securityContext"] == {
            "privileged": False, "allowPrivilegeEscalation": False, "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        }  # fmt: skip
        assert pod.container["resources"]["limits"].keys() == {"cpu", "memory"}
        assert [m["name"] for m in pod.container["volumeMounts"] if not m.get("readOnly")] == ["state"]
        for selecting in {kind, "PodMonitor"} & kinds:
            assert objects[selecting]["spec"]["selector"]["matchLabels"].items() <= labels.items()


def test_the_probe_is_placed_on_the_node_without_touching_a_loaded_one(render, tmp_path):
    pod = pod_of(render({"probe": {"enabled": True}}), "DaemonSet", tmp_path)
    (placing,) = pod.spec["initContainers"]
    (placed := pod.path("/host/probe-library/libfabricwatch-probe.so")).parent.mkdir()
    placed.write_text("an earlier release's")
    *shell, script = placing["command"]
    script = script.replace('"/host/', f'"{pod.root}/host/').replace("$(", f"$({sys.executable} -m ")
    with placed.open() as loaded:
        subprocess.run([*shell, script], env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)}, check=True)
        assert loaded.read() == "an earlier release's"
    assert b"ncclProfiler_v4" in placed.read_bytes()
    assert settings_of(pod).run.probe.stat().st_mode & 0o7777 == 0o1777
    assert "probe-" not in json.dumps(render({})["DaemonSet"])


def test_values_reach_the_settings_and_the_watcher_gets_nothing_of_the_node(render, tmp_path):
    objects = render(EVERYTHING)
    pod, watcher_pod = (pod_of(objects, kind, tmp_path) for kind in ("DaemonSet", "Deployment"))
    node, watcher = settings_of(pod), settings_of(watcher_pod)
    assert node.run.logs == (f"{pod.root}/var/nccl/**/*.log", f"{pod.root}/var/log/pods/ml_*/*/*.log")
    assert (node.run.exclude_devices, node.run.serve_evidence, node.fleet.token) == (("mlx5_9",), True, None)
    assert (node.stall.floor, watcher.stall.startup_steps, watcher.fleet.interval) == (7.5, 20, 2)
    assert (watcher.run.logs, watcher.fleet.token.read(), watcher.fleet.tls.ca_file.exists()) == (
        (),
        "sesame",
        True,
    )
    assert not re.search("hostPath|hostPID|hostNetwork|supplementalGroups", json.dumps(watcher_pod.spec))
    assert "authorization" not in json.dumps(objects["release-name-fabricwatch-sidecars"])


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"image": {}}, "set image.repository"),
        ({"access": {"hostPid": True}}, "hostPid"),
        ({"access": {"podLogs": True}}, "podLogs"),
        ({"endpoint": {"tlsSecret": "the-tls"}}, "set endpoint.serverName"),
        ({"settings": {"ecn": {"ratio": 0.01}}}, "settings.ecn also concerns the rules"),
        ({"prometheusRule": {"rules": "rules.yml"}}, "no rule groups"),
    ],
)
def test_a_mistake_in_the_values_is_named(helm, values, message):
    done = helm("template", values)
    assert done.returncode != 0
    assert message in done.stderr


def test_the_chart_knows_every_section_that_the_rules_read():
    class Spy:
        def __getattr__(self, name):
            read.add(name)
            return getattr(Config(), name)

    read = set()
    render_rules(Spy())
    guarded = re.search(
        r"pick \.Values\.settings (.*?)\|", (CHART / "templates/prometheusrule.yaml").read_text()
    )[1]
    assert read == set(re.findall(r"\w+", guarded))


def test_the_rules_are_the_shipped_ones_also_in_a_package(render, tmp_path):
    subprocess.run([program("helm"), "package", CHART, "-d", tmp_path], check=True, capture_output=True)
    objects = render({}, "--name-template", "x" * 53, chart=tmp_path / f"fabricwatch-{__version__}.tgz")
    assert objects["PrometheusRule"]["spec"] == yaml.safe_load((ROOT / "alerts/rules.yml").read_text())
    assert re.fullmatch(Config().prometheus.job, f"default/{objects['PodMonitor']['metadata']['name']}")


def test_other_thresholds_come_with_their_own_rules(render, tmp_path):
    settings = {"ecn": {"ratio": 0.02}, "buffer": {"bytes": 1 << 33, "for": 5}}
    (rules := tmp_path / "rules.yml").write_text(render_rules(load_config(flags=settings)))
    objects = render({"settings": settings}, f"--set-file=prometheusRule.rules={rules}")
    loaded = settings_of(pod_of(objects, "DaemonSet", tmp_path))
    assert objects["PrometheusRule"]["spec"] == yaml.safe_load(render_rules(loaded))
    assert loaded.buffer.bytes == 1 << 33


def test_each_access_that_is_not_granted_is_a_blind_spot(render, tmp_path):
    pod = pod_of(render({}), "DaemonSet", tmp_path)
    assert not re.search("hostPID|hostNetwork|/var/log", json.dumps(pod.spec))
    FakeSysfs(pod.path("/host/sys")).add("mlx5_0", "hostonly0")
    with pod.daemon() as daemon:
        daemon.wait_until(lambda: "mlx5_0" in daemon.blind_spots(), "the NIC")
        spots = daemon.blind_spots()
    assert "no pause counters on mlx5_0: the netdev is not in this network namespace" in spots
    assert "no process outside this container is in view" in spots
    assert "no job logs are followed" in spots


def test_the_granted_namespaces_logs_are_read_under_the_nodes_name(render, tmp_path):
    pod = pod_of(render({"access": GRANTED}), "DaemonSet", tmp_path)
    assert (pod.spec["hostNetwork"], pod.spec["hostPID"]) == (True, True)
    for number, namespace in enumerate(["ml", "web"]):
        job = FakeJob(tmp_path / namespace, hosts=[f"{namespace}-0"], number=number).begin()
        (folder := pod.path(f"/var/log/pods/{namespace}_{namespace}-0_{'a' * 32}/main")).mkdir(parents=True)
        lines = job.paths[0].read_text().splitlines(keepends=True)
        (folder / "0.log").write_text("".join(f"2026-03-02T14:07:11.25Z stdout F {line}" for line in lines))
    with pod.daemon() as daemon:
        jobs = daemon.wait_until(lambda: daemon.status()["jobs"], "the job")
        assert [job["hosts"] for job in jobs] == [["ml-0"]]
        assert daemon.metric("build_info", host="node-a") == 1
        assert not re.search("no job logs|outside this container", daemon.blind_spots())


@pytest.mark.parametrize("path", ["/dev/kmsg", "/var/log/kern.log"])
def test_the_kernels_log_is_read_with_no_more_privilege_than_it_needs(render, tmp_path, path):
    pod = pod_of(render({"access": GRANTED | {"kernelLog": path}}), "DaemonSet", tmp_path)
    is_root = pod.spec["securityContext"]["runAsUser"] == 0
    assert is_root == pod.container["securityContext"]["privileged"] == (path == "/dev/kmsg")
    (log := pod.path(f"/host{path}")).touch()
    with pod.daemon() as daemon:
        daemon.wait_until(lambda: daemon.metric("source_up", source="kernel"), "the kernel's log")
        with log.open("a") as file:
            file.write("NVRM: Xid (PCI:0000:19:00): 79, GPU has fallen off the bus.\n")
        daemon.wait_until(lambda: daemon.metric("kernel_fault_timestamp_seconds", host="node-a"), "the Xid")


@pytest.mark.parametrize("kind", ["DaemonSet", "Deployment"])
def test_the_pod_monitor_and_the_probes_get_past_the_token_and_tls(render, tmp_path, kind):
    name = GUARDED["serverName"]
    request = (
        f"req -x509 -newkey ed25519 -nodes -keyout key -out crt -subj /CN=x -addext subjectAltName=DNS:{name}"
    )
    subprocess.run([program("openssl"), *request.split()], cwd=tmp_path, check=True, capture_output=True)
    key, crt = (tmp_path / "key").read_text(), (tmp_path / "crt").read_text()
    secrets = SECRETS | {"the-tls": {"tls.crt": crt, "tls.key": key, "ca.crt": crt}}
    objects = render({"endpoint": GUARDED, "watcher": {"prometheus": f"http://127.0.0.1:{free_port()}"}})
    pod, scrape = (
        pod_of(objects, kind, tmp_path, secrets),
        objects["PodMonitor"]["spec"]["podMetricsEndpoints"][0],
    )
    ca, token = scrape["tlsConfig"]["ca"]["secret"], scrape["authorization"]["credentials"]
    trust = ssl.create_default_context(cadata=secrets[ca["name"]][ca["key"]])
    trust.check_hostname = False
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=trust)
    )

    def status(how, path, **headers):
        assert how["port"] == pod.container["ports"][0]["name"]
        url = f"{how['scheme'].lower()}://{daemon.url.partition('://')[2]}{path}"
        try:
            with opener.open(urllib.request.Request(url, headers=headers), timeout=DEADLINE) as response:
                return response.status
        except urllib.error.HTTPError as error:
            return error.code

    with pod.daemon() as daemon:
        assert scrape["tlsConfig"]["serverName"] == name
        assert status(scrape, "/metrics") == 401
        assert (
            status(scrape, "/metrics", Authorization=f"Bearer {secrets[token['name']][token['key']].strip()}")
            == 200
        )
        for probe in (pod.container[which]["httpGet"] for which in ("livenessProbe", "readinessProbe")):
            assert status(probe, probe["path"]) == 200


def test_the_sidecar_example_reads_what_its_trainer_writes(render, tmp_path):
    template = yaml.safe_load((ROOT / "deploy/kubernetes/sidecar.yaml").read_text())["spec"]["template"]
    pod, trainer = Pod(tmp_path / "pod", template["spec"], {}), template["spec"]["containers"][0]
    monitor = render({"podMonitor": {"sidecarNamespaces": ["ml"]}})["release-name-fabricwatch-sidecars"][
        "spec"
    ]
    assert monitor["selector"]["matchLabels"] == template["metadata"]["labels"]
    assert monitor["podMetricsEndpoints"][0]["port"] == pod.container["ports"][0]["name"]
    assert pod.container["restartPolicy"] == "Always"
    assert not {"startupProbe", "readinessProbe"} & pod.container.keys()
    log = next(variable["value"] for variable in trainer["env"] if variable["name"] == "NCCL_DEBUG_FILE")
    shutil.copy(FakeJob(tmp_path).begin().paths[0], pod.path(log))
    with pod.daemon(f"--ras=127.0.0.1:{free_port()}", f"--sysfs-root={tmp_path}") as daemon:
        assert daemon.wait_until(lambda: daemon.status()["jobs"], "the job")
