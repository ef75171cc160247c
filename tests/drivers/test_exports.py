"""Exports from log stores, written as those tools write them, give what the pods' own logs give."""

import csv
import gzip
import io
import json
from datetime import UTC, datetime
from random import Random
from typing import NamedTuple

import pytest

from fabricwatch import events as e
from fabricwatch.errors import FabricwatchError
from support.logs import OOM, T, analyse, command, info, read, verdict

TRACEBACK = ["Traceback (most recent call last):", '  File "train.py", line 9, in <module>', "    main()"]


class Entry(NamedTuple):
    time: float
    pod: str
    text: str

    @property
    def iso(self):
        return f"{datetime.fromtimestamp(self.time, UTC):%Y-%m-%dT%H:%M:%S.%f}Z"

    @property
    def ms(self):
        return round(self.time * 1000)

    @property
    def ns(self):
        return f"{self.ms}000000"


# No line says where or when it was written, and those of the traceback share an instant.
ENTRIES = [Entry(T + n, f"w-{pod}", f"step {n} | loss 2.5") for n in range(1, 6) for pod in (0, 1)]
ENTRIES += [Entry(T + 6.25, "w-1", text) for text in [*TRACEBACK, OOM]]
NEWEST = ENTRIES[::-1]


def lines(records):
    return "".join(json.dumps(record, separators=(",", ":")) + "\n" for record in records)


def table(header, rows, **options):
    csv.writer(text := io.StringIO(), **options).writerows([header, *rows])
    return text.getvalue()


def loki(entries):
    streams = [
        {
            "stream": {"container": "main", "pod": pod},
            "values": [[x.ns, x.text] for x in entries if x.pod == pod],
        }
        for pod in ("w-0", "w-1")
    ]
    return {
        "status": "success",
        "data": {"resultType": "streams", "result": streams, "stats": {"summary": {}}},
    }


def fluent_bit(x):
    return {
        "time": x.iso,
        "stream": "stdout",
        "log": x.text,
        "kubernetes": {"pod_name": x.pod, "host": "node-7"},
    }


def cloudwatch(x):
    message = json.dumps(fluent_bit(x))
    return {"logStreamName": x.pod, "timestamp": x.ms, "message": message, "ingestionTime": x.ms + 900}


def insights(x):
    return {"@timestamp": x.iso[:23].replace("T", " "), "@message": json.dumps(fluent_bit(x)), "@ptr": "Cm"}


def google(x):
    resource = {"labels": {"container_name": "main", "pod_name": x.pod}, "type": "k8s_container"}
    payload = {"jsonPayload": {"message": x.text}} if "step" in x.text else {"textPayload": x.text}
    labels = {"compute.googleapis.com/resource_name": "node-7"}
    return {"insertId": "x1", "labels": labels, "resource": resource, **payload, "timestamp": x.iso}


def elastic(x):
    source = {"@timestamp": x.iso, "message": x.text, "kubernetes": {"pod": {"name": x.pod}}}
    return {"_index": "logs", "_id": "1", "_source": source | {"host": {"name": "node-7"}}}


def elastic_fields(x):
    return {
        "_index": "logs",
        "fields": {"@timestamp": [x.iso], "message": [x.text], "kubernetes.pod.name": [x.pod]},
    }


def journal(x):
    message = list(f"\x1b[31m{x.text}\x1b[0m".encode()) if x.text == OOM else x.text
    fields = {"_HOSTNAME": f"{x.pod}.example", "SYSLOG_IDENTIFIER": "python", "MESSAGE": message}
    return {"__CURSOR": "s=1;i=2", "__REALTIME_TIMESTAMP": f"{x.ms}000", **fields}


def kibana_time(x):
    return f"{datetime.fromtimestamp(x.time, UTC):%b %-d, %Y @ %H:%M:%S.%f}"[:-3]


EXPORTS = {
    "loki": json.dumps(loki(NEWEST)),
    "loki, forward, in two pages": json.dumps(loki(ENTRIES[:7]), indent=2) + json.dumps(loki(ENTRIES[7:])),
    "logcli jsonl": lines({"labels": {"pod": x.pod}, "line": x.text, "timestamp": x.iso} for x in NEWEST),
    "logcli": "".join(f'{x.iso} {{pod="{x.pod}", stream="stdout"}} {x.text}\n' for x in NEWEST),
    "grafana json": json.dumps([{"line": x.text, "timestamp": x.ns, "fields": {"pod": x.pod}} for x in NEWEST]),
    "cloudwatch": json.dumps({"events": list(map(cloudwatch, ENTRIES)), "searchedLogStreams": []}, indent=4),
    "insights": json.dumps(
        {"results": [[{"field": k, "value": v} for k, v in insights(x).items()] for x in NEWEST]}, indent=4
    ),
    "insights json": json.dumps([insights(x) | {"@message": fluent_bit(x)} for x in NEWEST], indent=4),
    "insights csv": table(insights(ENTRIES[0]), (insights(x).values() for x in NEWEST)),
    "gcloud": json.dumps(list(map(google, NEWEST)), indent=2),
    "google sink": lines(map(google, ENTRIES)),
    "google csv": table(
        ['labels."k8s-pod/app"', "jsonPayload.message", "resource.labels.pod_name", "textPayload", "timestamp"],
        (["x1", "", x.pod, x.text, x.iso] for x in NEWEST),
    ),
    "elasticsearch": json.dumps({"took": 3, "hits": {"total": {"value": 14}, "hits": list(map(elastic, NEWEST))}}),
    "elasticsearch fields": json.dumps({"hits": {"hits": list(map(elastic_fields, NEWEST))}}, indent=2),
    "elasticdump": lines(map(elastic, ENTRIES)),
    "kibana csv": "Last hour\n\n" + table(
        ["@timestamp", "kubernetes.pod.name", "log", "message"],
        ([kibana_time(x), x.pod, x.text, "-"] for x in NEWEST), delimiter=";", quoting=csv.QUOTE_ALL,
    ),
    "journald": lines(map(journal, ENTRIES)),
    "journald, reversed and pretty": "".join(json.dumps(journal(x), indent="\t") + "\n" for x in NEWEST),
    "journald, as a sequence": "".join("\x1e" + lines([journal(x)]) for x in ENTRIES),
    "fluent bit": lines(map(fluent_bit, ENTRIES)),
}  # fmt: skip
UNLABELLED = {
    "grafana text": 'Line limit: "1000"\n\n\n' + "".join(f"{x.ms}\t{x.iso}\t{x.text}\n" for x in NEWEST),
    "grafana csv": table(
        ["Date", "Time", "Line", "tsNs", "id"], ([x.iso, "0", x.text, x.ns, "1"] for x in NEWEST)
    ),
    "cloudwatch csv": table(["timestamp", "message"], ([x.ms, x.text + "\n"] for x in ENTRIES)),
}


def analysed(text, folder, save=str.encode):
    (folder / "export").write_bytes(save(text))
    return analyse(folder / "export")


def steps(events):
    return [(event.time - T, event.step) for event in events if isinstance(event, e.Step)]


@pytest.mark.parametrize("name", EXPORTS)
def test_each_stream_keeps_its_host_its_times_and_its_order(name, tmp_path):
    events, report = analysed(EXPORTS[name], tmp_path)
    assert steps(events) == [(n, n) for n in range(1, 6) for _ in (0, 1)]
    assert len({event.source for event in events if isinstance(event, e.Step)}) == 2
    (fault,) = (event for event in events if isinstance(event, e.Fault))
    host = "node-7" if "node-7" in EXPORTS[name] else "w-1"
    assert (fault.time, fault.host, fault.line) == (T + 6.25, host, 9)
    assert fault.source.startswith(f"{tmp_path}/export/w-1")
    assert [(cause, hosts) for cause, _, _, hosts in verdict(report)] == [("rank_crashed", [host])]
    assert not any("skipped" in spot for spot in report.blind_spots)


@pytest.mark.parametrize("name", UNLABELLED)
def test_an_export_without_labels_is_one_stream(name, tmp_path):
    events, report = analysed(UNLABELLED[name], tmp_path)
    assert steps(events) == [(n, n) for n in range(1, 6) for _ in (0, 1)]
    assert [cause for cause, *_ in verdict(report)] == ["rank_crashed"]


@pytest.mark.parametrize("name", ["loki", "insights csv", "journald"])
def test_an_export_is_the_same_however_it_was_saved(name, tmp_path):
    expected = analysed(EXPORTS[name], tmp_path)[0]
    for save in (
        lambda t: t.encode("utf-16"),
        lambda t: f"$ the command that was typed\n\n{t}".encode(),
        lambda t: gzip.compress(t.replace("\n", "\r\n").encode("utf-8-sig")),
    ):
        assert analysed(EXPORTS[name], tmp_path, save)[0] == expected


@pytest.mark.parametrize("name", ["loki", "logcli", "logcli jsonl", "journald"])
def test_an_export_is_read_from_a_pipe(name):
    done = command("diagnose", "--json", data=EXPORTS[name].encode())
    assert [incident["cause"] for incident in json.loads(done.stdout)["incidents"]] == ["rank_crashed"]


@pytest.mark.parametrize("name", ["loki", "insights", "insights csv", "journald", "logcli"])
def test_no_damage_to_an_export_is_a_crash(name, tmp_path):
    random, whole = Random(1), EXPORTS[name]
    marks = [
        '"',
        "[",
        "]",
        "{",
        "}",
        ",",
        "\n",
        "null",
        "\\ud800",
        "1e999999999999999999999",
        "9" * 5000,
        "[[]]",
    ]
    for _ in range(50):
        at = random.randrange(len(whole))
        (tmp_path / "export").write_text(
            whole[:at] + random.choice(marks) + whole[at + random.randrange(9) :]
        )
        assert analyse(tmp_path)[1].blind_spots


def test_followed_json_lines_are_unwrapped_where_they_stand():
    xid = "NVRM: Xid (PCI:0000:3b:00): 79, pid=0, GPU has fallen off the bus."
    kernel = journal(Entry(T + 9, "node-7", xid)) | {"SYSLOG_IDENTIFIER": "kernel"}
    events = read(*lines([journal(ENTRIES[0]), kernel]).splitlines())
    assert [(type(event), event.time, event.line) for event in events] == [
        (e.Step, T + 1, 1),
        (e.Fault, T + 9, 2),
    ]
    assert events[1].host == "node-7"


@pytest.mark.parametrize(
    ("labels", "text"),
    [
        ({"pod": "launcher"}, f"[1,3]<stderr>:{OOM}"),
        ({"host": "login", "filename": "/home/slurm-1.out"}, OOM),
    ],
    ids=["launcher", "shipped file"],
)
def test_a_host_that_only_relays_lines_is_not_accused(labels, text, tmp_path):
    events, _ = analysed(lines([{"labels": labels, "line": text, "timestamp": ENTRIES[0].iso}]), tmp_path)
    assert [event.host for event in events if isinstance(event, e.Fault)] == [None]


@pytest.mark.parametrize(
    "labels",
    [
        {"labels": {"pod": "w-1", "node_name": "node-7"}},
        {"kubernetes": {"pod_name": "w-1", "host": "node-7"}},
    ],
)
@pytest.mark.parametrize(("before", "host"), [([], "node-7"), ([info("Connected all trees", "w-1")], "w-1")])
def test_an_error_is_of_the_pods_node_unless_nccl_names_the_pod(labels, before, host, tmp_path):
    records = [labels | {"line": text, "timestamp": ENTRIES[0].iso} for text in (*before, *TRACEBACK, OOM)]
    assert analysed(lines(records), tmp_path)[1].incidents[0].culprit.hosts == [host]


def test_a_message_of_several_lines_and_a_split_container_record_are_read_whole(tmp_path):
    iso = ENTRIES[0].iso
    texts = ["step 1 | loss 2\nstep 2 | loss 2", f"{iso} stdout P st", f"{iso} stdout F ep 3 | loss 2"]
    events, _ = analysed(json.dumps(loki([Entry(T + 1, "w-0", text) for text in texts])), tmp_path)
    assert steps(events) == [(1, 1), (1, 2), (1, 3)]


@pytest.mark.parametrize(
    "first", [{"lr": 0.1, "events": [], "line": "a"}, {"@timestamp": ENTRIES[0].iso, "message": "starting"}]
)
def test_a_log_that_begins_with_json_is_still_a_log(first, tmp_path):
    events, _ = analysed(f"{json.dumps(first)}\n{OOM}\n", tmp_path)
    assert [(event.source, event.line) for event in events if event.line] == [(f"{tmp_path}/export", 2)]


WHOLE = json.dumps(list(map(google, ENTRIES)))


@pytest.mark.parametrize(
    ("text", "why"),
    [
        (WHOLE[:-1], "the JSON is cut short"),
        (WHOLE[:-1] + ",oops]", "the JSON is damaged"),
        (WHOLE[:-1] + "," + "[" * 1000, "limit of 100 levels"),
        (WHOLE[:-1] + ',"' + "x" * (3 << 20), "limit of 2 MiB"),
        (EXPORTS["google csv"] + '"' + "x\n" * (1 << 20), "lacks its closing quote"),
    ],
    ids=["cut", "damaged", "deep", "long", "quote"],
)
def test_the_records_before_damage_stand_and_the_damage_is_told(text, why, tmp_path):
    report = analysed(text, tmp_path)[1]
    assert [cause for cause, *_ in verdict(report)] == ["rank_crashed"]
    assert why in " ".join(report.blind_spots)


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("---\ninsertId: x1\ntextPayload: hello\n", "Google Cloud export in YAML .* --format=json"),
        ("EVENTS\t1772460431000\thello\t1772460430000\n", "CloudWatch export in text .* --output json"),
        ("__CURSOR=s=1;i=2\nMESSAGE=hello\n", "journald export in fields .* -o json"),
        (json.dumps(loki([])), "a Loki export in which no record has a message"),
    ],
    ids=["yaml", "aws text", "journal", "empty"],
)
def test_an_export_that_is_not_read_is_named(text, why, tmp_path):
    with pytest.raises(FabricwatchError, match=why):
        analysed(text, tmp_path)
