"""The rules for ``TrainingIncident``, the one alert that pages.

An alert's labels are its identity. A verdict sharpens as evidence comes in, and passes between the sidecars and
the watcher, and each change of labels would page again. So the rule reads its own open alerts back from
``ALERTS`` and keeps their labels, while its annotations follow the verdict.
"""

from fabricwatch.causes import CAUSES
from fabricwatch.config import Config
from fabricwatch.metrics.incidents import RENAMED
from fabricwatch.promql.rule_parts import Alert, Group, Record, duration

_LABELS = "job_id, state, cause, reason, culprit, host, owner, action, workload, namespace, user"
_OWN = "fabricwatch:incident:sidecars"
_DUE = "fabricwatch:incident:due"
_OPEN = 'ALERTS{alertname="TrainingIncident", alertstate="firing"}'

# Binds $now to the labels of the present verdict, or while there is none to the page's own, and $pids to its pids.
_NOW = """{{- $now := $labels }}
    {{- with printf "fabricwatch:incident:due{job_id=%q,state=%q}" $labels.job_id $labels.state | query }}
    {{- $now = (first .).Labels }}
    {{- range . }}{{ if eq .Labels.culprit $labels.culprit }}{{ $now = .Labels }}{{ end }}{{ end }}
    {{- end }}
    {{- $pids := printf "fabricwatch_incident_pid{job_id=%q,culprit=%q}" $labels.job_id $now.culprit
    | printf "max by (rank, culprit_pod) (%s)" | query | sortByLabel "rank" -}}
    """
_DESCRIPTION = """{{ with $labels.job_id }}Job {{ . }}
    {{- with printf "topk(1, fabricwatch_job_info{job_id=%q,workload!=''})" . | query }}
    ({{ . | first | label "workload" }}){{ end }}{{ else }}The fabric{{ end }}: {{ $now.cause }},
    {{ with $now.culprit }}caused by {{ . }}{{ else }}with no proven culprit{{ end }}.
    {{- with $now.reason }} Reason: {{ . }}
    {{- with $pids }}{{ with first . | label "culprit_pod" }}; pod {{ . }}{{ end }}; pid
    {{- range $at, $pid := . }}{{ if $at }},{{ end }} {{ printf "%.0f" $pid.Value }}{{ end }}
    {{- end }}.{{ end }}"""
# A sidecar of an earlier release exports no next step, so it gets its cause's.
_NEXT_STEP = "\n".join(
    [
        "{{- with $now.next_step }}",
        '{{- if $pids }}{{ reReplaceAll "--pid PID" (first $pids | value | printf "--pid %.0f") . }}',
        "{{- else }}{{ . }}{{ end }}",
        "{{- else }}",
        *(
            f'{{{{- if eq $now.cause "{name}" }}}}{cause.next_step}{{{{ end }}}}'
            for name, cause in CAUSES.items()
        ),
        "{{- end }}",
    ]
)


def _renamed(expr: str) -> str:
    for name, exported in RENAMED.items():
        expr = f'label_replace({expr}, "{name}", "$1", "{exported}", "(.*)")'
    return expr


def page_group(config: Config) -> Group:
    window = config.prometheus.window
    own = Record(
        _OWN,
        """
        fabricwatch_incident
        unless on () max_over_time(fabricwatch_fleet_up[<window>]) == 1
        unless (
          fabricwatch_incident{cause=~"unknown|rank_missing"}
          and on (job_id) (
            fabricwatch_job_watched_timestamp_seconds{phase=~"checkpoint|evaluation"}
            or (
              fabricwatch_job_silence_seconds < fabricwatch_job_stall_limit_seconds
              unless on (instance, job_id) fabricwatch_job_watched_timestamp_seconds{phase=~"starting|suspended"}
              unless on (instance, job_id) fabricwatch_job_event_timestamp_seconds{event="logged"}
            )
            or fabricwatch_job_end_timestamp_seconds{outcome=~"completed|cancelled"}
          )
        )
        unless (
          fabricwatch_incident{cause="unknown"}
          and on (job_id) fabricwatch_job_watched_timestamp_seconds{phase=~"serving|graphs"}
        )
        """,
        "While a watcher has a verdict only that counts. Without one the sidecars' do, unless one of them "
        "sees progress, or knows why the others hear nothing.",
    )
    due = Record(
        _DUE,
        f"""
        max without (severity) (
          fabricwatch_fleet_incident{{severity="critical"}} == 1
          or (
            fabricwatch_fleet_incident_pages_after_seconds
              <= on (job_id) group_left () min by (job_id) (fabricwatch_job_silence_seconds)
            unless on (job_id) fabricwatch_job_end_timestamp_seconds
          )
          or {_OWN}{{severity="critical", culprit!=""}}
          or on (job_id, state) (
            {_OWN}{{culprit!="", state="stopped"}}
            and on (job_id, state) {_OWN}{{severity="critical"}}
          )
          or on (job_id, state) (
            {_OWN}{{severity="critical"}}
            and ignoring (severity) fabricwatch_incident offset {duration(window / 10)}
          )
        )
        """,
        "The incidents that should page now. The watcher says ahead which hangs will, and the sidecars' "
        "fresher series say when. A sidecar that can name a culprit speaks for those that cannot, and they "
        "wait a scrape for it.",
    )
    recent = f"max_over_time({_DUE}[<window>])"
    page = Alert(
        "TrainingIncident",
        f"""
        max by ({_LABELS}) (
          {_OPEN}
          and on (job_id, state) (
            {_DUE}
            or (
              {recent}
              unless (
                {recent}
                and on (job_id) fabricwatch_job_end_timestamp_seconds
                and on (instance) (fabricwatch_last_evaluation_timestamp_seconds or fabricwatch_fleet_up == 1)
              )
            )
          )
          or on (job_id, state) {_renamed(_DUE)}
        )
        """,
        "A training job has a critical incident.",
        _NOW + _DESCRIPTION,
        severity="critical",
        next_step=_NOW + _NEXT_STEP,
        note="The only alert that should page. It keeps the labels that it opened with, and its annotations "
        "follow the verdict. It outlasts its incident by a window, since a failed scrape would page twice, "
        "unless the job has ended and whoever reported it is still answering.",
    )
    note = "Needs sidecars that read the job's logs. Keep the rules in one group, in this order."
    return Group("fabricwatch-page", note, [own, due, page], max(1, window / 30))
