# Run with: promtool test rules alerts/rules_test.yml
# A case is named "<Alert> fires: ..." or "<Alert> stays quiet: ...". Samples are 15 s apart.
rule_files: [rules.yml]
evaluation_interval: 15s

tests:
  # Jobs

  - name: "TrainingIncident fires: once for several sidecars, and through a failed scrape"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_incident{instance="a", job_id="j", cause="rank_missing", severity="critical", owner="job", culprit="rank 13 on gpu-07"}', values: 1 1 1 stale 1}
      - {series: 'fabricwatch_incident{instance="b", job_id="j", cause="rank_missing", severity="critical", owner="job", culprit="rank 13 on gpu-07"}', values: 1 1 1 stale 1}
      - {series: 'fabricwatch_incident{instance="c", job_id="k", cause="unknown", severity="critical", owner="job"}', values: 1x4}
      - {series: 'fabricwatch_job_info{instance="c", job_id="k", workload="slurm-42"}', values: 1x4}
    alert_rule_test:
      - alertname: TrainingIncident
        eval_time: 45s
        exp_alerts:
          - exp_labels: {severity: critical, job_id: j, cause: rank_missing, owner: job, culprit: rank 13 on gpu-07}
            exp_annotations:
              summary: A training job has a critical incident.
              description: "Job j: rank_missing, caused by rank 13 on gpu-07."
              next_step: "Take that rank's stack with py-spy dump --native. The other ranks are only waiting."
              runbook: fabricwatch rules --runbook TrainingIncident
          - exp_labels: {severity: critical, job_id: k, cause: unknown, owner: job}
            exp_annotations:
              summary: A training job has a critical incident.
              description: "Job k (slurm-42): unknown, with no proven culprit."
              next_step: "Run fabricwatch diagnose on the job's logs while it hangs: it says what to collect."
              runbook: fabricwatch rules --runbook TrainingIncident

  - name: "TrainingIncident fires: a pause storm belongs to no job"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_incident{cause="pfc_storm", severity="critical", owner="operator", culprit="mlx5_0 on a"}', values: 1x1}
    alert_rule_test:
      - alertname: TrainingIncident
        eval_time: 15s
        exp_alerts:
          - exp_labels: {severity: critical, cause: pfc_storm, owner: operator, culprit: mlx5_0 on a}
            exp_annotations:
              summary: A training job has a critical incident.
              description: "The fabric: pfc_storm, caused by mlx5_0 on a."
              next_step: "Check that host's NIC and PCIe link, and drain it if it goes on sending pause."
              runbook: fabricwatch rules --runbook TrainingIncident

  - name: "TrainingIncident fires: two watchers' verdict, once, in place of the sidecars'"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_fleet_up{instance="w1"}', values: 1x4}
      - {series: 'fabricwatch_fleet_up{instance="w2"}', values: 1x4}
      - {series: 'fabricwatch_fleet_incident{instance="w1", job_id="j", cause="link_fault", severity="critical", owner="operator", culprit="mlx5_0 on a"}', values: 1x4}
      - {series: 'fabricwatch_fleet_incident{instance="w2", job_id="j", cause="link_fault", severity="critical", owner="operator", culprit="mlx5_0 on a"}', values: 1x4}
      - {series: 'fabricwatch_incident{instance="b", job_id="j", cause="unknown", severity="critical", owner="job"}', values: 1x4}
    alert_rule_test:
      - alertname: TrainingIncident
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical, job_id: j, cause: link_fault, owner: operator, culprit: mlx5_0 on a}
            exp_annotations:
              summary: A training job has a critical incident.
              description: "Job j: link_fault, caused by mlx5_0 on a."
              next_step: "Drain that host, and check its port, cable and switch port."
              runbook: fabricwatch rules --runbook TrainingIncident

  - name: "TrainingIncident fires: the sidecars take over from a watcher that has gone blind"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_fleet_up{instance="w"}', values: 1 1 0x8}
      - {series: 'fabricwatch_incident{instance="b", job_id="j", cause="unknown", severity="critical", owner="job"}', values: 1x10}
    alert_rule_test:
      - {alertname: TrainingIncident, eval_time: 1m, exp_alerts: []}
      - alertname: TrainingIncident
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, job_id: j, cause: unknown, owner: job}
            exp_annotations:
              summary: A training job has a critical incident.
              description: "Job j: unknown, with no proven culprit."
              next_step: "Run fabricwatch diagnose on the job's logs while it hangs: it says what to collect."
              runbook: fabricwatch rules --runbook TrainingIncident

  - name: "TrainingIncident fires: once, while its verdict sharpens and passes from a watcher to a sidecar"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_fleet_up{instance="w"}', values: 1x3 stale}
      - {series: 'fabricwatch_fleet_incident{instance="w", namespace="monitoring", host="admin", job_id="j", state="stopped", cause="rank_missing", reason="rank_behind", severity="critical", owner="job", action="investigate", culprit="rank 2 on a", culprit_host="a", job_namespace="ml", workload="bert", next_step="Run py-spy dump --pid PID."}', values: 1x3 stale}
      - {series: 'fabricwatch_incident{instance="a", job_id="j", state="stopped", cause="rank_crashed", reason="gpu_failed", severity="critical", owner="operator", action="drain", culprit="rank 2 on a", culprit_host="a", next_step="Drain the host."}', values: _x4 1x8}
      - {series: 'fabricwatch_incident_pid{instance="a", job_id="j", culprit="rank 2 on a", rank="2", culprit_pod="bert-worker-0"}', values: 1234567x12}
    alert_rule_test:
      - alertname: TrainingIncident
        eval_time: 30s
        exp_alerts:
          - exp_labels: &first {severity: critical, job_id: j, state: stopped, cause: rank_missing, reason: rank_behind, owner: job, action: investigate, culprit: rank 2 on a, host: a, namespace: ml, workload: bert}
            exp_annotations:
              summary: A training job has a critical incident.
              description: "Job j: rank_missing, caused by rank 2 on a. Reason: rank_behind; pod bert-worker-0; pid 1234567."
              next_step: Run py-spy dump --pid 1234567.
              runbook: fabricwatch rules --runbook TrainingIncident
      - alertname: TrainingIncident
        eval_time: 3m
        exp_alerts:
          - exp_labels: *first
            exp_annotations:
              summary: A training job has a critical incident.
              description: "Job j: rank_crashed, caused by rank 2 on a. Reason: gpu_failed; pod bert-worker-0; pid 1234567."
              next_step: Drain the host.
              runbook: fabricwatch rules --runbook TrainingIncident

  - name: "TrainingIncident fires: as soon as every sidecar has been silent for as long as the watcher says"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_fleet_up{instance="w"}', values: 1x5}
      - {series: 'fabricwatch_fleet_incident_pages_after_seconds{instance="w", job_id="j", cause="unknown", severity="warning", next_step="Look."}', values: 60x5}
      - {series: 'fabricwatch_job_silence_seconds{instance="a", job_id="j"}', values: 15+15x5}
      - {series: 'fabricwatch_job_silence_seconds{instance="b", job_id="j"}', values: 0+15x5}
    alert_rule_test:
      - {alertname: TrainingIncident, eval_time: 45s, exp_alerts: []}
      - alertname: TrainingIncident
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical, job_id: j, cause: unknown}
            exp_annotations:
              summary: A training job has a critical incident.
              description: "Job j: unknown, with no proven culprit."
              next_step: Look.
              runbook: fabricwatch rules --runbook TrainingIncident

  - name: "TrainingIncident fires: with the culprit that one sidecar knows, and only until the job is cancelled"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_incident{instance="a", job_id="j", state="stopped", cause="unknown", severity="critical"}', values: 1x2 stale}
      - {series: 'fabricwatch_incident{instance="b", job_id="j", state="stopped", cause="rank_missing", severity="warning", culprit="rank 9", next_step="Look."}', values: 1x2 stale}
      - {series: 'fabricwatch_last_evaluation_timestamp_seconds{instance="b"}', values: 0+15x4}
      - {series: 'fabricwatch_job_end_timestamp_seconds{instance="a", job_id="j", outcome="cancelled"}', values: _x3 40 40}
    alert_rule_test:
      - alertname: TrainingIncident
        eval_time: 30s
        exp_alerts:
          - exp_labels: {severity: critical, job_id: j, state: stopped, cause: rank_missing, culprit: rank 9}
            exp_annotations:
              summary: A training job has a critical incident.
              description: "Job j: rank_missing, caused by rank 9."
              next_step: Look.
              runbook: fabricwatch rules --runbook TrainingIncident
      - {alertname: TrainingIncident, eval_time: 45s, exp_alerts: []}

  - name: "TrainingIncident stays quiet: one sidecar knows of a checkpoint, or of the job's end"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_incident{instance="a", job_id="saving", cause="unknown", severity="critical", owner="job"}', values: 1x4}
      - {series: 'fabricwatch_job_watched_timestamp_seconds{instance="b", job_id="saving", phase="checkpoint"}', values: 0+15x4}
      - {series: 'fabricwatch_incident{instance="a", job_id="done", cause="unknown", severity="critical", owner="job"}', values: 1x4}
      - {series: 'fabricwatch_job_end_timestamp_seconds{instance="b", job_id="done", outcome="completed"}', values: 1x4}
    alert_rule_test:
      - {alertname: TrainingIncident, eval_time: 1m, exp_alerts: []}

  - name: "TrainingIncident stays quiet: the incident is a warning"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_incident{job_id="j", cause="compute_straggler", severity="warning"}', values: 1x4}
    alert_rule_test:
      - {alertname: TrainingIncident, eval_time: 1m, exp_alerts: []}

  - name: "SilentStall fires: every sidecar that can see progress sees none"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_job_silence_seconds{instance="a", job_id="j"}', values: 1 1 12}
      - {series: 'fabricwatch_job_silence_seconds{instance="b", job_id="j"}', values: 1 1 9}
      - {series: 'fabricwatch_job_stall_limit_seconds{instance="a", job_id="j"}', values: 6x2}
      - {series: 'fabricwatch_job_stall_limit_seconds{instance="b", job_id="j"}', values: 6x2}
      - {series: 'fabricwatch_job_stall_limit_seconds{instance="blind", job_id="j"}', values: 600x2}
    alert_rule_test:
      - alertname: SilentStall
        eval_time: 30s
        exp_alerts:
          - exp_labels: {severity: warning, job_id: j}
            exp_annotations:
              summary: A training job has stopped making progress.
              description: Job j has shown no progress on any node for 9s.
              runbook: fabricwatch rules --runbook SilentStall

  - name: "SilentStall stays quiet: one node goes on, or one knows of a checkpoint"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_job_silence_seconds{instance="a", job_id="going"}', values: 0+15x4}
      - {series: 'fabricwatch_job_silence_seconds{instance="b", job_id="going"}', values: 6x4}
      - {series: 'fabricwatch_job_stall_limit_seconds{instance="a", job_id="going"}', values: 6x4}
      - {series: 'fabricwatch_job_stall_limit_seconds{instance="b", job_id="going"}', values: 6x4}
      - {series: 'fabricwatch_job_silence_seconds{instance="a", job_id="saving"}', values: 0+15x4}
      - {series: 'fabricwatch_job_silence_seconds{instance="b", job_id="saving"}', values: 0+15x4}
      - {series: 'fabricwatch_job_stall_limit_seconds{instance="a", job_id="saving"}', values: 600x4}
      - {series: 'fabricwatch_job_stall_limit_seconds{instance="b", job_id="saving"}', values: 6x4}
    alert_rule_test:
      - {alertname: SilentStall, eval_time: 1m, exp_alerts: []}

  - name: "StepTimeHigh fires: one of two sidecars reads the step lines"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_job_step_loss_ratio{instance="a", job_id="j"}', values: _ 0.25}
      - {series: 'fabricwatch_job_ranks{instance="b", job_id="j"}', values: 8 8}
    alert_rule_test:
      - alertname: StepTimeHigh
        eval_time: 15s
        exp_alerts:
          - exp_labels: {severity: warning, job_id: j}
            exp_annotations:
              summary: A training job's steps have become slower.
              description: Job j loses 25% of its time to slow steps.
              runbook: fabricwatch rules --runbook StepTimeHigh

  - name: "StepTimeHigh stays quiet: steps grow with the batch, or have recovered"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_job_step_seconds{job_id="larger"}', values: 4 8 8 8 8}
      - {series: 'fabricwatch_job_step_loss_ratio{job_id="recovered"}', values: 0.25 0.25 stale}
    alert_rule_test:
      - {alertname: StepTimeHigh, eval_time: 1m, exp_alerts: []}

  - name: "DeviationRising fires: one sidecar's score passes 1"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_drift_score{instance="a", job_id="j"}', values: 0.2 1.25}
      - {series: 'fabricwatch_drift_score{instance="b", job_id="j"}', values: 0.2 0.9}
    alert_rule_test:
      - alertname: DeviationRising
        eval_time: 15s
        exp_alerts:
          - exp_labels: {severity: info, job_id: j}
            exp_annotations:
              summary: A training job is drifting from its baseline.
              description: The drift score of job j is 1.25 times its threshold.
              runbook: fabricwatch rules --runbook DeviationRising

  - name: "DeviationRising stays quiet: the score is exactly 1"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_drift_score{job_id="j"}', values: 1x4}
    alert_rule_test:
      - {alertname: DeviationRising, eval_time: 1m, exp_alerts: []}

  # Latency. Every rank makes one call a second, so a step of 3 in a sum is 0.2 s a call.

  - name: "NodeLatencyVariance fires: one of a host's two ranks is 16% short"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_collective_duration_seconds_sum{job_id="j", host="a", comm="dp", op="AllReduce", rank="0"}', values: 0+4.2x20}
      - {series: 'fabricwatch_collective_duration_seconds_count{job_id="j", host="a", comm="dp", op="AllReduce", rank="0"}', values: 0+15x20}
      - {series: 'fabricwatch_collective_duration_seconds_sum{job_id="j", host="a", comm="dp", op="AllReduce", rank="1"}', values: 0+5x20}
      - {series: 'fabricwatch_collective_duration_seconds_count{job_id="j", host="a", comm="dp", op="AllReduce", rank="1"}', values: 0+15x20}
      - {series: 'fabricwatch_collective_duration_seconds_sum{job_id="j", host="b", comm="dp", op="AllReduce", rank="2"}', values: 0+5x20}
      - {series: 'fabricwatch_collective_duration_seconds_count{job_id="j", host="b", comm="dp", op="AllReduce", rank="2"}', values: 0+15x20}
      - {series: 'fabricwatch_rank_communication_seconds_total{job_id="j", host="a", comm="dp", rank="0"}', values: 0+4.2x20}
      - {series: 'fabricwatch_rank_communication_seconds_total{job_id="j", host="a", comm="dp", rank="1"}', values: 0+5x20}
      - {series: 'fabricwatch_rank_communication_seconds_total{job_id="j", host="b", comm="dp", rank="2"}', values: 0+5x20}
    alert_rule_test:
      - alertname: NodeLatencyVariance
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, job_id: j, host: a}
            exp_annotations:
              summary: One node keeps the others waiting.
              description: "a arrives late in job j: its time in a collective is 16% shorter than that of the peers that wait for it."
              runbook: fabricwatch rules --runbook NodeLatencyVariance

  - name: "NodeLatencyVariance fires: two of four hosts are late"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_collective_duration_seconds_sum{job_id="j", host="a", comm="dp", op="AllReduce", rank="0"}', values: 0+3x20}
      - {series: 'fabricwatch_collective_duration_seconds_count{job_id="j", host="a", comm="dp", op="AllReduce", rank="0"}', values: 0+15x20}
      - {series: 'fabricwatch_collective_duration_seconds_sum{job_id="j", host="b", comm="dp", op="AllReduce", rank="1"}', values: 0+3x20}
      - {series: 'fabricwatch_collective_duration_seconds_count{job_id="j", host="b", comm="dp", op="AllReduce", rank="1"}', values: 0+15x20}
      - {series: 'fabricwatch_collective_duration_seconds_sum{job_id="j", host="c", comm="dp", op="AllReduce", rank="2"}', values: 0+6x20}
      - {series: 'fabricwatch_collective_duration_seconds_count{job_id="j", host="c", comm="dp", op="AllReduce", rank="2"}', values: 0+15x20}
      - {series: 'fabricwatch_collective_duration_seconds_sum{job_id="j", host="d", comm="dp", op="AllReduce", rank="3"}', values: 0+6x20}
      - {series: 'fabricwatch_collective_duration_seconds_count{job_id="j", host="d", comm="dp", op="AllReduce", rank="3"}', values: 0+15x20}
      - {series: 'fabricwatch_rank_communication_seconds_total{job_id="j", host="a", comm="dp", rank="0"}', values: 0+3x20}
      - {series: 'fabricwatch_rank_communication_seconds_total{job_id="j", host="b", comm="dp", rank="1"}', values: 0+3x20}
      - {series: 'fabricwatch_rank_communication_seconds_total{job_id="j", host="c", comm="dp", rank="2"}', values: 0+6x20}
      - {series: 'fabricwatch_rank_communication_seconds_total{job_id="j", host="d", comm="dp", rank="3"}', values: 0+6x20}
    alert_rule_test:
      - alertname: NodeLatencyVariance
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, job_id: j, host: a}
            exp_annotations:
              summary: One node keeps the others waiting.
              description: "a arrives late in job j: its time in a collective is 50% shorter than that of the peers that wait for it."
              runbook: fabricwatch rules --runbook NodeLatencyVariance
          - exp_labels: {severity: warning, job_id: j, host: b}
            exp_annotations:
              summary: One node keeps the others waiting.
              description: "b arrives late in job j: its time in a collective is 50% shorter than that of the peers that wait for it."
              runbook: fabricwatch rules --runbook NodeLatencyVariance

  # a is late. b waits for it in tp0, and so is just as late in dp1, but b's total equals d's.
  - name: "NodeLatencyVariance fires: on the culprit, and not on the victim that passes its delay on"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_collective_duration_seconds_sum{job_id="j", host="a", comm="tp0", op="AllReduce", rank="0"}', values: 0+1x20}
      - {series: 'fabricwatch_collective_duration_seconds_count{job_id="j", host="a", comm="tp0", op="AllReduce", rank="0"}', values: 0+15x20}
      - {series: 'fabricwatch_collective_duration_seconds_sum{job_id="j", host="b", comm="tp0", op="AllReduce", rank="1"}', values: 0+4x20}
      - {series: 'fabricwatch_collective_duration_seconds_count{job_id="j", host="b", comm="tp0", op="AllReduce", rank="1"}', values: 0+15x20}
      - {series: 'fabricwatch_collective_duration_seconds_sum{job_id="j", host="a", comm="dp0", op="AllReduce", rank="0"}', values: 0+2x20}
      - {series: 'fabricwatch_collective_duration_seconds_count{job_id="j", host="a", comm="dp0", op="AllReduce", rank="0"}', values: 0+15x20}
      - {series: 'fabricwatch_collective_duration_seconds_sum{job_id="j", host="c", comm="dp0", op="AllReduce", rank="1"}', values: 0+5x20}
      - {series: 'fabricwatch_collective_duration_seconds_count{job_id="j", host="c", comm="dp0", op="AllReduce", rank="1"}', values: 0+15x20}
      - {series: 'fabricwatch_collective_duration_seconds_sum{job_id="j", host="b", comm="dp1", op="AllReduce", rank="0"}', values: 0+2x20}
      - {series: 'fabricwatch_collective_duration_seconds_count{job_id="j", host="b", comm="dp1", op="AllReduce", rank="0"}', values: 0+15x20}
      - {series: 'fabricwatch_collective_duration_seconds_sum{job_id="j", host="d", comm="dp1", op="AllReduce", rank="1"}', values: 0+5x20}
      - {series: 'fabricwatch_collective_duration_seconds_count{job_id="j", host="d", comm="dp1", op="AllReduce", rank="1"}', values: 0+15x20}
      - {series: 'fabricwatch_rank_communication_seconds_total{job_id="j", host="a", comm="dp0", rank="0"}', values: 0+3x20}
      - {series: 'fabricwatch_rank_communication_seconds_total{job_id="j", host="c", comm="dp0", rank="1"}', values: 0+6x20}
      - {series: 'fabricwatch_rank_communication_seconds_total{job_id="j", host="b", comm="dp1", rank="0"}', values: 0+6x20}
      - {series: 'fabricwatch_rank_communication_seconds_total{job_id="j", host="d", comm="dp1", rank="1"}', values: 0+6x20}
    alert_rule_test:
      - alertname: NodeLatencyVariance
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, job_id: j, host: a}
            exp_annotations:
              summary: One node keeps the others waiting.
              description: "a arrives late in job j: its time in a collective is 75% shorter than that of the peers that wait for it."
              runbook: fabricwatch rules --runbook NodeLatencyVariance

  - name: "NodeLatencyVariance stays quiet: 14% short"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_collective_duration_seconds_sum{job_id="j", host="a", comm="dp", op="AllReduce", rank="0"}', values: 0+4.3x20}
      - {series: 'fabricwatch_collective_duration_seconds_count{job_id="j", host="a", comm="dp", op="AllReduce", rank="0"}', values: 0+15x20}
      - {series: 'fabricwatch_collective_duration_seconds_sum{job_id="j", host="b", comm="dp", op="AllReduce", rank="1"}', values: 0+5x20}
      - {series: 'fabricwatch_collective_duration_seconds_count{job_id="j", host="b", comm="dp", op="AllReduce", rank="1"}', values: 0+15x20}
      - {series: 'fabricwatch_rank_communication_seconds_total{job_id="j", host="a", comm="dp", rank="0"}', values: 0+4.3x20}
      - {series: 'fabricwatch_rank_communication_seconds_total{job_id="j", host="b", comm="dp", rank="1"}', values: 0+5x20}
    alert_rule_test:
      - {alertname: NodeLatencyVariance, eval_time: 5m, exp_alerts: []}

  - name: "NodeLatencyVariance stays quiet: the wait is 1.9% of wall time"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_collective_duration_seconds_sum{job_id="j", host="a", comm="dp", op="AllReduce", rank="0"}', values: 0+0.1x20}
      - {series: 'fabricwatch_collective_duration_seconds_count{job_id="j", host="a", comm="dp", op="AllReduce", rank="0"}', values: 0+15x20}
      - {series: 'fabricwatch_collective_duration_seconds_sum{job_id="j", host="b", comm="dp", op="AllReduce", rank="1"}', values: 0+0.385x20}
      - {series: 'fabricwatch_collective_duration_seconds_count{job_id="j", host="b", comm="dp", op="AllReduce", rank="1"}', values: 0+15x20}
      - {series: 'fabricwatch_rank_communication_seconds_total{job_id="j", host="a", comm="dp", rank="0"}', values: 0+0.1x20}
      - {series: 'fabricwatch_rank_communication_seconds_total{job_id="j", host="b", comm="dp", rank="1"}', values: 0+0.385x20}
    alert_rule_test:
      - {alertname: NodeLatencyVariance, eval_time: 5m, exp_alerts: []}

  - name: "NodeLatencyVariance stays quiet: all ranks are on one host"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_collective_duration_seconds_sum{job_id="j", host="a", comm="dp", op="AllReduce", rank="0"}', values: 0+1x20}
      - {series: 'fabricwatch_collective_duration_seconds_count{job_id="j", host="a", comm="dp", op="AllReduce", rank="0"}', values: 0+15x20}
      - {series: 'fabricwatch_collective_duration_seconds_sum{job_id="j", host="a", comm="dp", op="AllReduce", rank="1"}', values: 0+5x20}
      - {series: 'fabricwatch_collective_duration_seconds_count{job_id="j", host="a", comm="dp", op="AllReduce", rank="1"}', values: 0+15x20}
      - {series: 'fabricwatch_rank_communication_seconds_total{job_id="j", host="a", comm="dp", rank="0"}', values: 0+1x20}
      - {series: 'fabricwatch_rank_communication_seconds_total{job_id="j", host="a", comm="dp", rank="1"}', values: 0+5x20}
    alert_rule_test:
      - {alertname: NodeLatencyVariance, eval_time: 5m, exp_alerts: []}

  - name: "NodeLatencyVariance stays quiet: one host is early, and the others agree"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_collective_duration_seconds_sum{job_id="j", host="a", comm="dp", op="AllReduce", rank="0"}', values: 0+3x20}
      - {series: 'fabricwatch_collective_duration_seconds_count{job_id="j", host="a", comm="dp", op="AllReduce", rank="0"}', values: 0+15x20}
      - {series: 'fabricwatch_collective_duration_seconds_sum{job_id="j", host="b", comm="dp", op="AllReduce", rank="1"}', values: 0+3x20}
      - {series: 'fabricwatch_collective_duration_seconds_count{job_id="j", host="b", comm="dp", op="AllReduce", rank="1"}', values: 0+15x20}
      - {series: 'fabricwatch_collective_duration_seconds_sum{job_id="j", host="c", comm="dp", op="AllReduce", rank="2"}', values: 0+3x20}
      - {series: 'fabricwatch_collective_duration_seconds_count{job_id="j", host="c", comm="dp", op="AllReduce", rank="2"}', values: 0+15x20}
      - {series: 'fabricwatch_collective_duration_seconds_sum{job_id="j", host="d", comm="dp", op="AllReduce", rank="3"}', values: 0+9x20}
      - {series: 'fabricwatch_collective_duration_seconds_count{job_id="j", host="d", comm="dp", op="AllReduce", rank="3"}', values: 0+15x20}
      - {series: 'fabricwatch_rank_communication_seconds_total{job_id="j", host="a", comm="dp", rank="0"}', values: 0+3x20}
      - {series: 'fabricwatch_rank_communication_seconds_total{job_id="j", host="b", comm="dp", rank="1"}', values: 0+3x20}
      - {series: 'fabricwatch_rank_communication_seconds_total{job_id="j", host="c", comm="dp", rank="2"}', values: 0+3x20}
      - {series: 'fabricwatch_rank_communication_seconds_total{job_id="j", host="d", comm="dp", rank="3"}', values: 0+9x20}
    alert_rule_test:
      - {alertname: NodeLatencyVariance, eval_time: 5m, exp_alerts: []}

  - name: "NodeLatencyVariance stays quiet: lateness rotates every 30 s"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_collective_duration_seconds_sum{job_id="j", host="a", comm="dp", op="AllReduce", rank="0"}', values: 0 1 2 8 14 20 26 27 28 34 40 46 52 53 54 60 66 72 78 79 80}
      - {series: 'fabricwatch_collective_duration_seconds_count{job_id="j", host="a", comm="dp", op="AllReduce", rank="0"}', values: 0+15x20}
      - {series: 'fabricwatch_collective_duration_seconds_sum{job_id="j", host="b", comm="dp", op="AllReduce", rank="1"}', values: 0 6 12 13 14 20 26 32 38 39 40 46 52 58 64 65 66 72 78 84 90}
      - {series: 'fabricwatch_collective_duration_seconds_count{job_id="j", host="b", comm="dp", op="AllReduce", rank="1"}', values: 0+15x20}
      - {series: 'fabricwatch_collective_duration_seconds_sum{job_id="j", host="c", comm="dp", op="AllReduce", rank="2"}', values: 0 6 12 18 24 25 26 32 38 44 50 51 52 58 64 70 76 77 78 84 90}
      - {series: 'fabricwatch_collective_duration_seconds_count{job_id="j", host="c", comm="dp", op="AllReduce", rank="2"}', values: 0+15x20}
      - {series: 'fabricwatch_rank_communication_seconds_total{job_id="j", host="a", comm="dp", rank="0"}', values: 0 1 2 8 14 20 26 27 28 34 40 46 52 53 54 60 66 72 78 79 80}
      - {series: 'fabricwatch_rank_communication_seconds_total{job_id="j", host="b", comm="dp", rank="1"}', values: 0 6 12 13 14 20 26 32 38 39 40 46 52 58 64 65 66 72 78 84 90}
      - {series: 'fabricwatch_rank_communication_seconds_total{job_id="j", host="c", comm="dp", rank="2"}', values: 0 6 12 18 24 25 26 32 38 44 50 51 52 58 64 70 76 77 78 84 90}
    alert_rule_test:
      - {alertname: NodeLatencyVariance, eval_time: 3m, exp_alerts: []}
      - {alertname: NodeLatencyVariance, eval_time: 3m30s, exp_alerts: []}
      - {alertname: NodeLatencyVariance, eval_time: 4m, exp_alerts: []}
      - {alertname: NodeLatencyVariance, eval_time: 4m30s, exp_alerts: []}
      - {alertname: NodeLatencyVariance, eval_time: 5m, exp_alerts: []}

  - name: "NodeLatencyVariance stays quiet: one step is very late"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_collective_duration_seconds_sum{job_id="j", host="a", comm="dp", op="AllReduce", rank="0"}', values: 0+2x20}
      - {series: 'fabricwatch_collective_duration_seconds_count{job_id="j", host="a", comm="dp", op="AllReduce", rank="0"}', values: 0+15x20}
      - {series: 'fabricwatch_collective_duration_seconds_sum{job_id="j", host="b", comm="dp", op="AllReduce", rank="1"}', values: 0 2 4 6 8 22 24 26 28 30 32 34 36 38 40 42 44 46 48 50 52}
      - {series: 'fabricwatch_collective_duration_seconds_count{job_id="j", host="b", comm="dp", op="AllReduce", rank="1"}', values: 0+15x20}
      - {series: 'fabricwatch_rank_communication_seconds_total{job_id="j", host="a", comm="dp", rank="0"}', values: 0+2x20}
      - {series: 'fabricwatch_rank_communication_seconds_total{job_id="j", host="b", comm="dp", rank="1"}', values: 0 2 4 6 8 22 24 26 28 30 32 34 36 38 40 42 44 46 48 50 52}
    alert_rule_test:
      - {alertname: NodeLatencyVariance, eval_time: 2m, exp_alerts: []}
      - {alertname: NodeLatencyVariance, eval_time: 2m15s, exp_alerts: []}
      - {alertname: NodeLatencyVariance, eval_time: 2m30s, exp_alerts: []}
      - {alertname: NodeLatencyVariance, eval_time: 3m30s, exp_alerts: []}

  - name: "NodeLatencyVariance stays quiet: a pipeline stage is late in every replica"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_collective_duration_seconds_sum{job_id="j", host="a", comm="world", op="AllReduce", rank="0"}', values: 0+1x20}
      - {series: 'fabricwatch_collective_duration_seconds_count{job_id="j", host="a", comm="world", op="AllReduce", rank="0"}', values: 0+15x20}
      - {series: 'fabricwatch_collective_duration_seconds_sum{job_id="j", host="b", comm="world", op="AllReduce", rank="1"}', values: 0+5x20}
      - {series: 'fabricwatch_collective_duration_seconds_count{job_id="j", host="b", comm="world", op="AllReduce", rank="1"}', values: 0+15x20}
      - {series: 'fabricwatch_rank_communication_seconds_total{job_id="j", host="a", comm="stage0", rank="0"}', values: 0+2x20}
      - {series: 'fabricwatch_rank_communication_seconds_total{job_id="j", host="c", comm="stage0", rank="1"}', values: 0+2x20}
      - {series: 'fabricwatch_rank_communication_seconds_total{job_id="j", host="b", comm="stage1", rank="0"}', values: 0+6x20}
      - {series: 'fabricwatch_rank_communication_seconds_total{job_id="j", host="d", comm="stage1", rank="1"}', values: 0+6x20}
    alert_rule_test:
      - {alertname: NodeLatencyVariance, eval_time: 5m, exp_alerts: []}

  - name: "NodeLatencyVariance stays quiet: totals differ, and each operation agrees"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_collective_duration_seconds_sum{job_id="j", host="a", comm="dp", op="AllReduce", rank="0"}', values: 0+3x20}
      - {series: 'fabricwatch_collective_duration_seconds_count{job_id="j", host="a", comm="dp", op="AllReduce", rank="0"}', values: 0+15x20}
      - {series: 'fabricwatch_collective_duration_seconds_sum{job_id="j", host="b", comm="dp", op="AllReduce", rank="1"}', values: 0+3x20}
      - {series: 'fabricwatch_collective_duration_seconds_count{job_id="j", host="b", comm="dp", op="AllReduce", rank="1"}', values: 0+15x20}
      - {series: 'fabricwatch_collective_duration_seconds_sum{job_id="j", host="b", comm="extra", op="AllGather", rank="0"}', values: 0+5x20}
      - {series: 'fabricwatch_collective_duration_seconds_count{job_id="j", host="b", comm="extra", op="AllGather", rank="0"}', values: 0+15x20}
      - {series: 'fabricwatch_collective_duration_seconds_sum{job_id="j", host="a", comm="pp", op="Recv", rank="0"}', values: 0+1x20}
      - {series: 'fabricwatch_collective_duration_seconds_count{job_id="j", host="a", comm="pp", op="Recv", rank="0"}', values: 0+15x20}
      - {series: 'fabricwatch_collective_duration_seconds_sum{job_id="j", host="b", comm="pp", op="Recv", rank="1"}', values: 0+2x20}
      - {series: 'fabricwatch_collective_duration_seconds_count{job_id="j", host="b", comm="pp", op="Recv", rank="1"}', values: 0+15x20}
      - {series: 'fabricwatch_rank_communication_seconds_total{job_id="j", host="a", comm="dp", rank="0"}', values: 0+4x20}
      - {series: 'fabricwatch_rank_communication_seconds_total{job_id="j", host="b", comm="dp", rank="1"}', values: 0+10x20}
    alert_rule_test:
      - {alertname: NodeLatencyVariance, eval_time: 5m, exp_alerts: []}

  - name: "CollectiveLatencyHigh fires: slow on both nodes, seen by two sidecars or by one"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_collective_transfer_ratio{instance="a", job_id="j", comm="dp", op="AllReduce"}', values: 1 1.6}
      - {series: 'fabricwatch_collective_transfer_ratio{instance="b", job_id="j", comm="dp", op="AllReduce"}', values: 1 3}
      - {series: 'fabricwatch_collective_transfer_ratio{instance="a", job_id="j", comm="tp", op="AllReduce"}', values: 1 1}
      - {series: 'fabricwatch_collective_transfer_ratio{instance="head", job_id="k", comm="dp", op="AllGather"}', values: 1 2}
      - {series: 'fabricwatch_collective_duration_seconds_count{instance="head", job_id="k", host="c", comm="dp", op="AllGather", rank="0"}', values: 0 15}
      - {series: 'fabricwatch_collective_duration_seconds_count{instance="head", job_id="k", host="d", comm="dp", op="AllGather", rank="1"}', values: 0 15}
    alert_rule_test:
      - alertname: CollectiveLatencyHigh
        eval_time: 15s
        exp_alerts:
          - exp_labels: {severity: warning, job_id: j, op: AllReduce}
            exp_annotations:
              summary: A collective is slow on every node.
              description: AllReduce in job j takes 1.60 times its baseline, waiting excluded; the limit is 1.5.
              runbook: fabricwatch rules --runbook CollectiveLatencyHigh
          - exp_labels: {severity: warning, job_id: k, op: AllGather}
            exp_annotations:
              summary: A collective is slow on every node.
              description: AllGather in job k takes 2.00 times its baseline, waiting excluded; the limit is 1.5.
              runbook: fabricwatch rules --runbook CollectiveLatencyHigh

  - name: "CollectiveLatencyHigh stays quiet: one node is at the limit, and the other waits for it"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_collective_transfer_ratio{instance="a", job_id="j", comm="dp", op="AllReduce"}', values: 1.5x4}
      - {series: 'fabricwatch_collective_transfer_ratio{instance="b", job_id="j", comm="dp", op="AllReduce"}', values: 4x4}
    alert_rule_test:
      - {alertname: CollectiveLatencyHigh, eval_time: 1m, exp_alerts: []}

  - name: "CollectiveLatencyHigh stays quiet: one node is seen alone, or a third has no baseline yet"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_collective_transfer_ratio{instance="a", job_id="alone", comm="dp", op="AllReduce"}', values: 4x4}
      - {series: 'fabricwatch_collective_duration_seconds_count{instance="a", job_id="alone", host="a", comm="dp", op="AllReduce", rank="0"}', values: 0+15x4}
      - {series: 'fabricwatch_collective_duration_seconds_count{instance="a", job_id="alone", host="a", comm="dp", op="AllReduce", rank="1"}', values: 0+15x4}
      - {series: 'fabricwatch_collective_transfer_ratio{instance="a", job_id="j", comm="dp", op="AllReduce"}', values: 4x4}
      - {series: 'fabricwatch_collective_transfer_ratio{instance="b", job_id="j", comm="dp", op="AllReduce"}', values: 4x4}
      - {series: 'fabricwatch_collective_duration_seconds_count{instance="c", job_id="j", host="c", comm="dp", op="AllReduce", rank="2"}', values: 0+15x4}
    alert_rule_test:
      - {alertname: CollectiveLatencyHigh, eval_time: 1m, exp_alerts: []}

  # Fabric, from the sidecar

  - name: "PfcPauseFrames fires: one frame on a NIC, and a switch port that two sidecars poll"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_pause_frames_total{instance="a", host="a", device="mlx5_0", port="1", direction="rx", priority="3"}', values: 7 7 7 8 8 8x10}
      - {series: 'fabricwatch_pause_seconds_total{instance="a", host="a", device="mlx5_0", port="1", direction="rx", priority="3"}', values: 0+0.75x4}
      - {series: 'fabricwatch_pause_frames_total{instance="a", switch_port="leaf1:Ethernet7/1", direction="tx"}', values: 0+30x4}
      - {series: 'fabricwatch_pause_frames_total{instance="b", switch_port="leaf1:Ethernet7/1", direction="tx"}', values: 0+30x4}
    alert_rule_test:
      - alertname: PfcPauseFrames
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, host: a, device: mlx5_0, port: "1", direction: rx, priority: "3"}
            exp_annotations:
              summary: Pause frames are rising on a port.
              description: a mlx5_0 port 1 received 1 pause frames at priority 3 in 60s. Paused 5% of the time.
              runbook: fabricwatch rules --runbook PfcPauseFrames
          - exp_labels: {severity: warning, switch_port: "leaf1:Ethernet7/1", direction: tx}
            exp_annotations:
              summary: Pause frames are rising on a port.
              description: leaf1:Ethernet7/1 sent 120 pause frames in 60s.
              runbook: fabricwatch rules --runbook PfcPauseFrames
      - {alertname: PfcPauseFrames, eval_time: 3m, exp_alerts: []}

  - name: "PfcPauseFrames stays quiet: a counter is flat, is reset, or is first seen above 0"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_pause_frames_total{host="flat", direction="rx"}', values: 100x4}
      - {series: 'fabricwatch_pause_frames_total{host="reset", direction="rx"}', values: 100 100 3 3 3}
      - {series: 'fabricwatch_pause_frames_total{host="new", direction="rx"}', values: _ _ 500 500 500}
    alert_rule_test:
      - {alertname: PfcPauseFrames, eval_time: 1m, exp_alerts: []}

  - name: "EcnMarkingHigh fires: 0.11% of packets are marked"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_ecn_marked_packets_total{host="a", device="mlx5_0", port="1"}', values: 0+1100x8}
      - {series: 'fabricwatch_ecn_observed_packets_total{host="a", device="mlx5_0", port="1"}', values: 0+1000000x8}
    alert_rule_test:
      - alertname: EcnMarkingHigh
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, host: a, device: mlx5_0, port: "1"}
            exp_annotations:
              summary: Too many packets carry an ECN mark.
              description: "a mlx5_0 port 1: 0.11% of packets were marked in 60s; the limit is 0.1%."
              runbook: fabricwatch rules --runbook EcnMarkingHigh

  - name: "EcnMarkingHigh stays quiet: 0.09% are marked, packets are few, or the counter is reset or new"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_ecn_marked_packets_total{host="low"}', values: 0+900x4}
      - {series: 'fabricwatch_ecn_observed_packets_total{host="low"}', values: 0+1000000x4}
      - {series: 'fabricwatch_ecn_marked_packets_total{host="few"}', values: 0+1000x4}
      - {series: 'fabricwatch_ecn_observed_packets_total{host="few"}', values: 0+2400x4}
      - {series: 'fabricwatch_ecn_marked_packets_total{host="reset"}', values: 90000 90000 50000 50000 50000}
      - {series: 'fabricwatch_ecn_observed_packets_total{host="reset"}', values: 0+1000000x4}
      - {series: 'fabricwatch_ecn_marked_packets_total{host="new"}', values: _ _ 50000 50000 50000}
      - {series: 'fabricwatch_ecn_observed_packets_total{host="new"}', values: 0+1000000x4}
    alert_rule_test:
      - {alertname: EcnMarkingHigh, eval_time: 1m, exp_alerts: []}

  - name: "SwitchBufferHigh fires: above 80% of the capacity, or above 4 MiB without one"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_switch_queue_peak_bytes{switch_port="leaf1:Ethernet1", queue="3"}', values: 829440x4}
      - {series: 'fabricwatch_switch_queue_capacity_bytes{switch_port="leaf1:Ethernet1", queue="3"}', values: 1024000x4}
      - {series: 'fabricwatch_switch_queue_peak_bytes{switch_port="leaf2:Ethernet1"}', values: 5242880x4}
    alert_rule_test:
      - alertname: SwitchBufferHigh
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, switch_port: "leaf1:Ethernet1", queue: "3"}
            exp_annotations:
              summary: A switch queue stays nearly full.
              description: leaf1:Ethernet1 queue 3 peaks at 810kiB.
              runbook: fabricwatch rules --runbook SwitchBufferHigh
          - exp_labels: {severity: warning, switch_port: "leaf2:Ethernet1"}
            exp_annotations:
              summary: A switch queue stays nearly full.
              description: leaf2:Ethernet1 peaks at 5MiB.
              runbook: fabricwatch rules --runbook SwitchBufferHigh

  - name: "SwitchBufferHigh stays quiet: 79% of a large buffer, exactly 4 MiB, or one burst"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_switch_queue_peak_bytes{switch_port="leaf1:large"}', values: 79000000x4}
      - {series: 'fabricwatch_switch_queue_capacity_bytes{switch_port="leaf1:large"}', values: 100000000x4}
      - {series: 'fabricwatch_switch_queue_peak_bytes{switch_port="leaf1:unknown"}', values: 4194304x4}
      - {series: 'fabricwatch_switch_queue_peak_bytes{switch_port="leaf1:burst"}', values: 0 0 9000000 0 9000000}
    alert_rule_test:
      - {alertname: SwitchBufferHigh, eval_time: 1m, exp_alerts: []}

  # The sidecar itself

  - name: "FabricwatchDown fires: no answer for two minutes"
    interval: 15s
    input_series:
      - {series: 'up{job="fabricwatch", instance="a:9478"}', values: 1 0x12}
    alert_rule_test:
      - alertname: FabricwatchDown
        eval_time: 2m30s
        exp_alerts:
          - exp_labels: {severity: warning, job: fabricwatch, instance: "a:9478"}
            exp_annotations:
              summary: A fabricwatch sidecar cannot be scraped.
              description: a:9478 does not answer, so faults on its node go unseen.
              runbook: fabricwatch rules --runbook FabricwatchDown

  - name: "FabricwatchDown stays quiet: a short outage, or another program's"
    interval: 15s
    input_series:
      - {series: 'up{job="fabricwatch", instance="a:9478"}', values: 1 1 1 0x7}
      - {series: 'up{job="node", instance="a:9100"}', values: "0x10"}
    alert_rule_test:
      - {alertname: FabricwatchDown, eval_time: 2m30s, exp_alerts: []}

  - name: "FabricwatchStuck fires: scrapes work, and the stamp stands still"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_last_evaluation_timestamp_seconds{instance="a:9478"}', values: 0 15 30x18}
    alert_rule_test:
      - alertname: FabricwatchStuck
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: warning, instance: "a:9478"}
            exp_annotations:
              summary: A fabricwatch sidecar has stopped evaluating.
              description: a:9478 answers scrapes, but its main loop stands still and its metrics are old.
              runbook: fabricwatch rules --runbook FabricwatchStuck

  - name: "FabricwatchStuck stays quiet: the clock is an hour behind, the halt is short, or the sidecar is down"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_last_evaluation_timestamp_seconds{instance="behind"}', values: -3600+15x16}
      - {series: 'fabricwatch_last_evaluation_timestamp_seconds{instance="short"}', values: 0+15x6 90x9}
      - {series: 'fabricwatch_last_evaluation_timestamp_seconds{instance="down"}', values: 0 15 stale}
    alert_rule_test:
      - {alertname: FabricwatchStuck, eval_time: 4m, exp_alerts: []}

  - name: "FabricwatchBlind fires: nothing is recognised, no progress shows, or a source fails"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_blind{instance="a", signal="everything"}', values: 1x44}
      - {series: 'fabricwatch_blind{instance="b", signal="progress"}', values: 1x44}
      - {series: 'fabricwatch_source_up{instance="b", source="scrape", target="leaf1:9100"}', values: "0x44"}
    alert_rule_test:
      - alertname: FabricwatchBlind
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, signal: everything}
            exp_annotations:
              summary: A fabricwatch sidecar cannot see.
              description: a has recognised no job log and no counter.
              runbook: fabricwatch rules --runbook FabricwatchBlind
          - exp_labels: {severity: warning, instance: b, signal: progress}
            exp_annotations:
              summary: A fabricwatch sidecar cannot see.
              description: b sees a job but no sign of progress, and would miss a stall.
              runbook: fabricwatch rules --runbook FabricwatchBlind
          - exp_labels: {severity: warning, instance: b, source: scrape, target: "leaf1:9100"}
            exp_annotations:
              summary: A fabricwatch sidecar cannot see.
              description: b cannot read its scrape source leaf1:9100.
              runbook: fabricwatch rules --runbook FabricwatchBlind

  - name: "FabricwatchBlind stays quiet: an InfiniBand node without Inspector, or a job starting up"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_blind{instance="a", signal="timing"}', values: 1x44}
      - {series: 'fabricwatch_blind{instance="a", signal="pause"}', values: 1x44}
      - {series: 'fabricwatch_blind{instance="a", signal="ecn"}', values: 1x44}
      - {series: 'fabricwatch_blind{instance="a", signal="progress"}', values: 0x7 1x36}
      - {series: 'fabricwatch_source_up{instance="a", source="logs"}', values: 1x44}
    alert_rule_test:
      - {alertname: FabricwatchBlind, eval_time: 11m, exp_alerts: []}

  # node_exporter

  - name: "PfcPauseFrames fires: node_exporter, with each vendor's names"
    interval: 15s
    input_series:
      - {series: 'node_ethtool_received_prio3_pause{instance="a", device="mlx5"}', values: 7 7 7 9 9}
      - {series: 'node_ethtool_received_prio4_pause{instance="a", device="mlx5"}', values: 7x4}
      - {series: 'node_ethtool_transmitted_prio3_pause{instance="a", device="mlx5"}', values: 7x4}
      - {series: 'node_ethtool_transmitted_pfc_ena_frames_pri5{instance="a", device="bnxt"}', values: 0+1x4}
      - {series: 'node_ethtool_received_priority_0_xoff_nic{instance="a", device="ice"}', values: 0+1x4}
      - {series: 'node_ethtool_frames_transmitted_pripause{instance="a", device="ionic"}', values: 0+1x4}
    alert_rule_test:
      - alertname: PfcPauseFrames
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, exporter: node_exporter, instance: a, device: mlx5, direction: rx, priority: "3"}
            exp_annotations:
              summary: Pause frames are rising on a port.
              description: a mlx5 received 2 pause frames at priority 3 in 60s.
              runbook: fabricwatch rules --runbook PfcPauseFrames
          - exp_labels: {severity: warning, exporter: node_exporter, instance: a, device: bnxt, direction: tx, priority: "5"}
            exp_annotations:
              summary: Pause frames are rising on a port.
              description: a bnxt sent 4 pause frames at priority 5 in 60s.
              runbook: fabricwatch rules --runbook PfcPauseFrames
          - exp_labels: {severity: warning, exporter: node_exporter, instance: a, device: ice, direction: rx, priority: "0"}
            exp_annotations:
              summary: Pause frames are rising on a port.
              description: a ice received 4 pause frames at priority 0 in 60s.
              runbook: fabricwatch rules --runbook PfcPauseFrames
          - exp_labels: {severity: warning, exporter: node_exporter, instance: a, device: ionic, direction: tx}
            exp_annotations:
              summary: Pause frames are rising on a port.
              description: a ionic sent 4 pause frames in 60s.
              runbook: fabricwatch rules --runbook PfcPauseFrames

  - name: "PfcPauseFrames stays quiet: node_exporter, with a reset, a new series, and look-alike names"
    interval: 15s
    input_series:
      - {series: 'node_ethtool_received_prio3_pause{device="reset"}', values: 100 100 3 3 3}
      - {series: 'node_ethtool_received_prio3_pause{device="new"}', values: _ _ 500 500 500}
      - {series: 'node_ethtool_received_prio3_pause_duration{device="eth0"}', values: 0+9x4}
      - {series: 'node_ethtool_received_prio3_packets{device="eth0"}', values: 0+9x4}
      - {series: 'node_ethtool_received_priority_3_xon_nic{device="eth0"}', values: 0+9x4}
    alert_rule_test:
      - {alertname: PfcPauseFrames, eval_time: 1m, exp_alerts: []}

  - name: "EcnMarkingHigh fires: node_exporter"
    interval: 15s
    input_series:
      - {series: 'node_infiniband_np_ecn_marked_roce_packets_received_total{instance="a", device="mlx5_0", port="1"}', values: 0+1100x8}
      - {series: 'node_infiniband_port_packets_received_total{instance="a", device="mlx5_0", port="1"}', values: 0+1000000x8}
    alert_rule_test:
      - alertname: EcnMarkingHigh
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, exporter: node_exporter, instance: a, device: mlx5_0, port: "1"}
            exp_annotations:
              summary: Too many packets carry an ECN mark.
              description: "a mlx5_0 port 1: 0.11% of packets were marked in 60s; the limit is 0.1%."
              runbook: fabricwatch rules --runbook EcnMarkingHigh

  - name: "EcnMarkingHigh stays quiet: node_exporter, with 0.09% marked, few packets, or a reset"
    interval: 15s
    input_series:
      - {series: 'node_infiniband_np_ecn_marked_roce_packets_received_total{device="low"}', values: 0+900x4}
      - {series: 'node_infiniband_port_packets_received_total{device="low"}', values: 0+1000000x4}
      - {series: 'node_infiniband_np_ecn_marked_roce_packets_received_total{device="few"}', values: 0+1000x4}
      - {series: 'node_infiniband_port_packets_received_total{device="few"}', values: 0+2400x4}
      - {series: 'node_infiniband_np_ecn_marked_roce_packets_received_total{device="reset"}', values: 90000 90000 50000 50000 50000}
      - {series: 'node_infiniband_port_packets_received_total{device="reset"}', values: 0+1000000x4}
    alert_rule_test:
      - {alertname: EcnMarkingHigh, eval_time: 1m, exp_alerts: []}

  # rdma_exporter

  - name: "PfcPauseFrames fires: rdma_exporter"
    interval: 15s
    input_series:
      - {series: 'rdma_roce_pfc_pause_frames_total{instance="a", device="mlx5_0", port="1", netdev="eth2", direction="tx", priority="3"}', values: 7 7 7 9 9}
    alert_rule_test:
      - alertname: PfcPauseFrames
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, exporter: rdma_exporter, instance: a, device: mlx5_0, port: "1", netdev: eth2, direction: tx, priority: "3"}
            exp_annotations:
              summary: Pause frames are rising on a port.
              description: a mlx5_0 port 1 sent 2 pause frames at priority 3 in 60s.
              runbook: fabricwatch rules --runbook PfcPauseFrames

  - name: "PfcPauseFrames stays quiet: rdma_exporter, with a reset and a new series"
    interval: 15s
    input_series:
      - {series: 'rdma_roce_pfc_pause_frames_total{device="reset", direction="rx"}', values: 100 100 3 3 3}
      - {series: 'rdma_roce_pfc_pause_frames_total{device="new", direction="rx"}', values: _ _ 500 500 500}
    alert_rule_test:
      - {alertname: PfcPauseFrames, eval_time: 1m, exp_alerts: []}

  - name: "EcnMarkingHigh fires: rdma_exporter, with each vendor's names"
    interval: 15s
    input_series:
      - {series: 'rdma_np_ecn_marked_roce_packets_total{instance="a", device="mlx5_0"}', values: 0+1100x8}
      - {series: 'rdma_port_rcv_packets_total{instance="a", device="mlx5_0"}', values: 0+1000000x8}
      - {series: 'rdma_rx_ecn_marked_pkts_total{instance="a", device="bnxt_re0"}', values: 0+1100x8}
      - {series: 'rdma_rx_roce_only_pkts_total{instance="a", device="bnxt_re0"}', values: 0+1000000x8}
      - {series: 'rdma_rx_pkts_total{instance="a", device="bnxt_re0"}', values: 0+2000000x8}
      - {series: 'rdma_rx_rdma_ecn_pkts_total{instance="a", device="ionic_0"}', values: 0+1100x8}
      - {series: 'rdma_rx_rdma_ucast_pkts_total{instance="a", device="ionic_0"}', values: 0+1000000x8}
    alert_rule_test:
      - alertname: EcnMarkingHigh
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, exporter: rdma_exporter, instance: a, device: mlx5_0}
            exp_annotations:
              summary: Too many packets carry an ECN mark.
              description: "a mlx5_0: 0.11% of packets were marked in 60s; the limit is 0.1%."
              runbook: fabricwatch rules --runbook EcnMarkingHigh
          - exp_labels: {severity: warning, exporter: rdma_exporter, instance: a, device: bnxt_re0}
            exp_annotations:
              summary: Too many packets carry an ECN mark.
              description: "a bnxt_re0: 0.11% of packets were marked in 60s; the limit is 0.1%."
              runbook: fabricwatch rules --runbook EcnMarkingHigh
          - exp_labels: {severity: warning, exporter: rdma_exporter, instance: a, device: ionic_0}
            exp_annotations:
              summary: Too many packets carry an ECN mark.
              description: "a ionic_0: 0.11% of packets were marked in 60s; the limit is 0.1%."
              runbook: fabricwatch rules --runbook EcnMarkingHigh

  - name: "EcnMarkingHigh stays quiet: rdma_exporter, with 0.09% marked, or few packets"
    interval: 15s
    input_series:
      - {series: 'rdma_np_ecn_marked_roce_packets_total{device="low"}', values: 0+900x4}
      - {series: 'rdma_port_rcv_packets_total{device="low"}', values: 0+1000000x4}
      - {series: 'rdma_np_ecn_marked_roce_packets_total{device="few"}', values: 0+1000x4}
      - {series: 'rdma_port_rcv_packets_total{device="few"}', values: 0+2400x4}
    alert_rule_test:
      - {alertname: EcnMarkingHigh, eval_time: 1m, exp_alerts: []}

  # Links

  - name: "LinkDown fires: a NIC, and a switch port that two sidecars read"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_link_up{host="a", device="mlx5_0", port="1"}', values: 1 1 0}
      - {series: 'fabricwatch_link_up{instance="a", switch_port="leaf1:Eth1"}', values: 1 0 0}
      - {series: 'fabricwatch_link_up{instance="b", switch_port="leaf1:Eth1"}', values: 1 1 0}
    alert_rule_test:
      - alertname: LinkDown
        eval_time: 30s
        exp_alerts:
          - exp_labels: {severity: warning, host: a, device: mlx5_0, port: "1"}
            exp_annotations:
              summary: A link in use is down.
              description: "a mlx5_0 port 1 is down."
              runbook: fabricwatch rules --runbook LinkDown
          - exp_labels: {severity: warning, switch_port: "leaf1:Eth1"}
            exp_annotations:
              summary: A link in use is down.
              description: "leaf1:Eth1 is down."
              runbook: fabricwatch rules --runbook LinkDown

  - name: "LinkDown stays quiet: the link is back, or its state is unknown"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_link_up{host="a", device="mlx5_0", port="1"}', values: 1 0 1}
      - {series: 'fabricwatch_link_up{host="b", device="mlx5_0", port="1"}', values: 1 1 stale}
    alert_rule_test:
      - {alertname: LinkDown, eval_time: 30s, exp_alerts: []}

  - name: "LinkFlapping fires: twice in nine minutes"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_link_downs_total{host="a", device="mlx5_0", port="1"}', values: 0 1x35 2}
    alert_rule_test:
      - alertname: LinkFlapping
        eval_time: 9m15s
        exp_alerts:
          - exp_labels: {severity: warning, host: a, device: mlx5_0, port: "1"}
            exp_annotations:
              summary: A link keeps going down.
              description: "a mlx5_0 port 1 went down 2 times in 600s."
              runbook: fabricwatch rules --runbook LinkFlapping

  - name: "LinkFlapping stays quiet: once, twice in eleven minutes, or a restart"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_link_downs_total{host="once", device="mlx5_0", port="1"}', values: _x44 7 8}
      - {series: 'fabricwatch_link_downs_total{host="apart", device="mlx5_0", port="1"}', values: 0 1x43 2}
      - {series: 'fabricwatch_link_downs_total{host="restart", device="mlx5_0", port="1"}', values: 5x43 1}
    alert_rule_test:
      - {alertname: LinkFlapping, eval_time: 11m15s, exp_alerts: []}

  - name: "LinkErrors fires: one symbol error"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_link_errors_total{host="a", device="mlx5_0", port="1", counter="symbol_errors"}', values: 0 0 0 1 1}
    alert_rule_test:
      - alertname: LinkErrors
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, host: a, device: mlx5_0, port: "1", counter: symbol_errors}
            exp_annotations:
              summary: A link is corrupting data.
              description: "a mlx5_0 port 1: symbol_errors rose by 1 in 60s."
              runbook: fabricwatch rules --runbook LinkErrors

  - name: "LinkErrors stays quiet: old errors, or a restart"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_link_errors_total{host="a", device="mlx5_0", port="1", counter="symbol_errors"}', values: 90x4}
      - {series: 'fabricwatch_link_errors_total{host="b", device="mlx5_0", port="1", counter="symbol_errors"}', values: 90 90 90 3 3}
    alert_rule_test:
      - {alertname: LinkErrors, eval_time: 1m, exp_alerts: []}

  - name: "RdmaRetransmissions fires: 0.011% of packets, one timeout, or 11 with no packet count"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_rdma_retransmissions_total{host="a", device="mlx5_0", port="1", counter="retransmits"}', values: 0+110x3}
      - {series: 'fabricwatch_rdma_received_packets_total{host="a", device="mlx5_0", port="1"}', values: 0+1000000x3}
      - {series: 'fabricwatch_rdma_retransmissions_total{host="b", device="mlx5_0", port="1", counter="ack_timeouts"}', values: 0 0 0 1}
      - {series: 'fabricwatch_rdma_received_packets_total{host="b", device="mlx5_0", port="1"}', values: 0+1000000x3}
      - {series: 'fabricwatch_rdma_retransmissions_total{host="c", device="mlx5_0", port="1", counter="retransmits"}', values: 0 0 0 11}
    alert_rule_test:
      - alertname: RdmaRetransmissions
        eval_time: 45s
        exp_alerts:
          - exp_labels: {severity: warning, host: a, device: mlx5_0, port: "1", counter: retransmits}
            exp_annotations:
              summary: A NIC has to send packets again.
              description: "a mlx5_0 port 1: retransmits rose by 330 in 60s."
              runbook: fabricwatch rules --runbook RdmaRetransmissions
          - exp_labels: {severity: warning, host: b, device: mlx5_0, port: "1", counter: ack_timeouts}
            exp_annotations:
              summary: A NIC has to send packets again.
              description: "b mlx5_0 port 1: ack_timeouts rose by 1 in 60s."
              runbook: fabricwatch rules --runbook RdmaRetransmissions
          - exp_labels: {severity: warning, host: c, device: mlx5_0, port: "1", counter: retransmits}
            exp_annotations:
              summary: A NIC has to send packets again.
              description: "c mlx5_0 port 1: retransmits rose by 11 in 60s."
              runbook: fabricwatch rules --runbook RdmaRetransmissions

  - name: "RdmaRetransmissions stays quiet: 0.009% of packets, or nine on a quiet port"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_rdma_retransmissions_total{host="a", device="mlx5_0", port="1", counter="retransmits"}', values: 0+90x3}
      - {series: 'fabricwatch_rdma_received_packets_total{host="a", device="mlx5_0", port="1"}', values: 0+1000000x3}
      - {series: 'fabricwatch_rdma_retransmissions_total{host="b", device="mlx5_0", port="1", counter="retransmits"}', values: 0+3x3}
      - {series: 'fabricwatch_rdma_received_packets_total{host="b", device="mlx5_0", port="1"}', values: 0+100x3}
    alert_rule_test:
      - {alertname: RdmaRetransmissions, eval_time: 45s, exp_alerts: []}

  - name: "LosslessDrops fires: on a NIC and in a switch queue"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_lossless_drops_total{host="a", device="mlx5_0", port="1", priority="3"}', values: 0 0 2}
      - {series: 'fabricwatch_lossless_drops_total{switch_port="leaf1:Eth1", queue="3"}', values: 4 4 9}
    alert_rule_test:
      - alertname: LosslessDrops
        eval_time: 30s
        exp_alerts:
          - exp_labels: {severity: warning, host: a, device: mlx5_0, port: "1", priority: "3"}
            exp_annotations:
              summary: A lossless class is dropping packets.
              description: "a mlx5_0 port 1 dropped 2 packets at priority 3 in 60s."
              runbook: fabricwatch rules --runbook LosslessDrops
          - exp_labels: {severity: warning, switch_port: "leaf1:Eth1", queue: "3"}
            exp_annotations:
              summary: A lossless class is dropping packets.
              description: "leaf1:Eth1 queue 3 dropped 5 packets in 60s."
              runbook: fabricwatch rules --runbook LosslessDrops

  - name: "LosslessDrops stays quiet: old drops, or a restart"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_lossless_drops_total{host="a", device="mlx5_0", port="1", priority="3"}', values: 7x2}
      - {series: 'fabricwatch_lossless_drops_total{host="b", device="mlx5_0", port="1", priority="3"}', values: 7 7 0}
    alert_rule_test:
      - {alertname: LosslessDrops, eval_time: 30s, exp_alerts: []}

  - name: "TransmitWaitHigh fires: two of five nodes wait 11 times as long as the rest"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_transmit_wait_ticks_total{host="a", device="mlx5_0", port="1"}', values: 0+165000000x12}
      - {series: 'fabricwatch_transmit_wait_ticks_total{host="b", device="mlx5_0", port="1"}', values: 0+165000000x12}
      - {series: 'fabricwatch_transmit_wait_ticks_total{host="c", device="mlx5_0", port="1"}', values: 0+15000000x12}
      - {series: 'fabricwatch_transmit_wait_ticks_total{host="d", device="mlx5_0", port="1"}', values: 0+15000000x12}
      - {series: 'fabricwatch_transmit_wait_ticks_total{host="e", device="mlx5_0", port="1"}', values: 0+15000000x12}
    alert_rule_test:
      - alertname: TransmitWaitHigh
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, host: a, device: mlx5_0, port: "1"}
            exp_annotations:
              summary: A port waits unusually long for credit to send.
              description: "a mlx5_0 port 1 waits 11M ticks a second, over 10 times the usual."
              runbook: fabricwatch rules --runbook TransmitWaitHigh
          - exp_labels: {severity: warning, host: b, device: mlx5_0, port: "1"}
            exp_annotations:
              summary: A port waits unusually long for credit to send.
              description: "b mlx5_0 port 1 waits 11M ticks a second, over 10 times the usual."
              runbook: fabricwatch rules --runbook TransmitWaitHigh

  - name: "TransmitWaitHigh fires: busy peers never wait"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_transmit_wait_ticks_total{host="a", device="mlx5_0", port="1"}', values: 0+30000000x12}
      - {series: 'fabricwatch_transmit_wait_ticks_total{host="b", device="mlx5_0", port="1"}', values: 0+0x12}
      - {series: 'fabricwatch_transmit_wait_ticks_total{host="c", device="mlx5_0", port="1"}', values: 0+0x12}
      - {series: 'fabricwatch_transmit_wait_ticks_total{host="d", device="mlx5_0", port="1"}', values: 0+0x12}
      - {series: 'fabricwatch_rdma_transmitted_bytes_total{host="a", device="mlx5_0", port="1"}', values: 0+15000000000x12}
      - {series: 'fabricwatch_rdma_transmitted_bytes_total{host="b", device="mlx5_0", port="1"}', values: 0+15000000000x12}
      - {series: 'fabricwatch_rdma_transmitted_bytes_total{host="c", device="mlx5_0", port="1"}', values: 0+15000000000x12}
      - {series: 'fabricwatch_rdma_transmitted_bytes_total{host="d", device="mlx5_0", port="1"}', values: 0+15000000000x12}
    alert_rule_test:
      - alertname: TransmitWaitHigh
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, host: a, device: mlx5_0, port: "1"}
            exp_annotations:
              summary: A port waits unusually long for credit to send.
              description: "a mlx5_0 port 1 waits 2M ticks a second, over 10 times the usual."
              runbook: fabricwatch rules --runbook TransmitWaitHigh

  - name: "TransmitWaitHigh fires: with no peers, 11 times its own past"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_transmit_wait_ticks_total{host="a", device="mlx5_0", port="1"}', values: 0+15000000x20 465000000+165000000x12}
    alert_rule_test:
      - alertname: TransmitWaitHigh
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, host: a, device: mlx5_0, port: "1"}
            exp_annotations:
              summary: A port waits unusually long for credit to send.
              description: "a mlx5_0 port 1 waits 11M ticks a second, over 10 times the usual."
              runbook: fabricwatch rules --runbook TransmitWaitHigh

  - name: "TransmitWaitHigh stays quiet: nine times its peers, and a switch port has another tick"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_transmit_wait_ticks_total{host="a", device="mlx5_0", port="1"}', values: 0+135000000x12}
      - {series: 'fabricwatch_transmit_wait_ticks_total{host="b", device="mlx5_0", port="1"}', values: 0+15000000x12}
      - {series: 'fabricwatch_transmit_wait_ticks_total{host="c", device="mlx5_0", port="1"}', values: 0+15000000x12}
      - {series: 'fabricwatch_transmit_wait_ticks_total{host="d", device="mlx5_0", port="1"}', values: 0+15000000x12}
      - {series: 'fabricwatch_transmit_wait_ticks_total{switch_port="leaf1:Eth1"}', values: 0+1500000000x12}
    alert_rule_test:
      - {alertname: TransmitWaitHigh, eval_time: 3m, exp_alerts: []}

  - name: "TransmitWaitHigh stays quiet: far above its peers, but under a million ticks"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_transmit_wait_ticks_total{host="a", device="mlx5_0", port="1"}', values: 0+13500000x12}
      - {series: 'fabricwatch_transmit_wait_ticks_total{host="b", device="mlx5_0", port="1"}', values: 0+150x12}
      - {series: 'fabricwatch_transmit_wait_ticks_total{host="c", device="mlx5_0", port="1"}', values: 0+150x12}
      - {series: 'fabricwatch_transmit_wait_ticks_total{host="d", device="mlx5_0", port="1"}', values: 0+150x12}
    alert_rule_test:
      - {alertname: TransmitWaitHigh, eval_time: 3m, exp_alerts: []}

  - name: "TransmitWaitHigh stays quiet: the other nodes are idle"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_transmit_wait_ticks_total{host="a", device="mlx5_0", port="1"}', values: 0+165000000x12}
      - {series: 'fabricwatch_rdma_transmitted_bytes_total{host="a", device="mlx5_0", port="1"}', values: 0+15000000000x12}
      - {series: 'fabricwatch_transmit_wait_ticks_total{host="b", device="mlx5_0", port="1"}', values: 0+0x12}
      - {series: 'fabricwatch_transmit_wait_ticks_total{host="c", device="mlx5_0", port="1"}', values: 0+0x12}
      - {series: 'fabricwatch_transmit_wait_ticks_total{host="d", device="mlx5_0", port="1"}', values: 0+0x12}
      - {series: 'fabricwatch_rdma_transmitted_bytes_total{host="b", device="mlx5_0", port="1"}', values: 0+1500x12}
      - {series: 'fabricwatch_rdma_transmitted_bytes_total{host="c", device="mlx5_0", port="1"}', values: 0+1500x12}
      - {series: 'fabricwatch_rdma_transmitted_bytes_total{host="d", device="mlx5_0", port="1"}', values: 0+1500x12}
    alert_rule_test:
      - {alertname: TransmitWaitHigh, eval_time: 3m, exp_alerts: []}

  - name: "TransmitWaitHigh stays quiet: with no peers, nine times its past, an idle past, or one burst"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_transmit_wait_ticks_total{host="a", device="mlx5_0", port="1"}', values: 0+15000000x20 435000000+135000000x12}
      - {series: 'fabricwatch_transmit_wait_ticks_total{host="b", device="mlx5_0", port="1"}', values: 0x20 0+900000000x12}
      - {series: 'fabricwatch_transmit_wait_ticks_total{host="c", device="mlx5_0", port="1"}', values: 0+15000000x24 9000000000+15000000x8}
    alert_rule_test:
      - {alertname: TransmitWaitHigh, eval_time: 7m, exp_alerts: []}

  - name: "PfcStorm fires: paused 52% of the time, or the watchdog"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_pause_seconds_total{host="a", device="mlx5_0", port="1", direction="tx", priority="3"}', values: 0+7.8x4}
      - {series: 'fabricwatch_pause_seconds_total{host="b", device="mlx5_0", port="1", direction="rx", priority="3"}', values: 0+15.1x4}
      - {series: 'fabricwatch_pfc_watchdog_stormed{switch_port="leaf1:Eth1", queue="3"}', values: 1x4}
      - {series: 'fabricwatch_pfc_watchdog_events_total{switch_port="leaf1:Eth1", queue="3"}', values: 0 1x3}
      - {series: 'fabricwatch_pfc_watchdog_events_total{switch_port="leaf1:Eth1", queue="4"}', values: 0 0 0 1 1}
    alert_rule_test:
      - alertname: PfcStorm
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, host: a, device: mlx5_0, port: "1", direction: tx, priority: "3"}
            exp_annotations:
              summary: A port is in a pause storm.
              description: "a mlx5_0 port 1 pauses its neighbour 52% of the time."
              runbook: fabricwatch rules --runbook PfcStorm
          - exp_labels: {severity: warning, host: b, device: mlx5_0, port: "1", direction: rx, priority: "3"}
            exp_annotations:
              summary: A port is in a pause storm.
              description: "b mlx5_0 port 1 is paused 100% of the time."
              runbook: fabricwatch rules --runbook PfcStorm
          - exp_labels: {severity: warning, switch_port: "leaf1:Eth1", queue: "3"}
            exp_annotations:
              summary: A port is in a pause storm.
              description: "leaf1:Eth1 queue 3: the PFC watchdog has fired."
              runbook: fabricwatch rules --runbook PfcStorm
          - exp_labels: {severity: warning, switch_port: "leaf1:Eth1", queue: "4"}
            exp_annotations:
              summary: A port is in a pause storm.
              description: "leaf1:Eth1 queue 4: the PFC watchdog has fired."
              runbook: fabricwatch rules --runbook PfcStorm

  - name: "PfcStorm stays quiet: paused 48% of the time, and the watchdog fired long ago"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_pause_seconds_total{host="a", device="mlx5_0", port="1", direction="tx", priority="3"}', values: 0+7.2x4}
      - {series: 'fabricwatch_pfc_watchdog_events_total{switch_port="leaf1:Eth1", queue="3"}', values: 2x4}
    alert_rule_test:
      - {alertname: PfcStorm, eval_time: 1m, exp_alerts: []}

  # Tails

  - name: "TailLatencyShift fires: 0.11% in one communicator"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_collective_tail_ratio{job_id="j", op="AllReduce", comm="a"}', values: 0 0.0011}
      - {series: 'fabricwatch_collective_tail_ratio{job_id="j", op="AllReduce", comm="b"}', values: 0 0}
    alert_rule_test:
      - alertname: TailLatencyShift
        eval_time: 15s
        exp_alerts:
          - exp_labels: {severity: warning, job_id: j, op: AllReduce}
            exp_annotations:
              summary: A collective's slowest transfers have become slower.
              description: "At least 0.11% of AllReduce transfers in job j are well above the baseline's p99.9."
              runbook: fabricwatch rules --runbook TailLatencyShift

  - name: "TailLatencyShift stays quiet: exactly 0.1%"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_collective_tail_ratio{job_id="j", op="AllReduce", comm="a"}', values: 0 0.001}
    alert_rule_test:
      - {alertname: TailLatencyShift, eval_time: 15s, exp_alerts: []}

  # The weekly baseline. The clock starts at 0, so an old stamp is negative.

  - name: "BaselineRegression fires: the latest verdict"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_baseline_verdict{baseline="a", verdict="regression"}', values: 1x1}
      - {series: 'fabricwatch_baseline_verdict{baseline="a", verdict="pass"}', values: 0x1}
    alert_rule_test:
      - alertname: BaselineRegression
        eval_time: 0s
        exp_alerts:
          - exp_labels: {severity: warning, baseline: a}
            exp_annotations:
              summary: The cluster is slower than its baseline.
              description: "The latest comparison with a found a slower sweep, or wrong values."
              runbook: fabricwatch rules --runbook BaselineRegression

  - name: "BaselineRegression stays quiet: the sweep was not comparable"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_baseline_verdict{baseline="a", verdict="regression"}', values: 0x1}
      - {series: 'fabricwatch_baseline_verdict{baseline="a", verdict="pass"}', values: 0x1}
      - {series: 'fabricwatch_baseline_verdict{baseline="a", verdict="not_comparable"}', values: 1x1}
    alert_rule_test:
      - {alertname: BaselineRegression, eval_time: 0s, exp_alerts: []}

  - name: "BaselineUnchecked fires: not comparable, 11 days old, or once for an old error"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_baseline_verdict{baseline="a", verdict="not_comparable"}', values: 1x1}
      - {series: 'fabricwatch_baseline_last_run_timestamp_seconds{baseline="a"}', values: -86400x1}
      - {series: 'fabricwatch_baseline_verdict{baseline="b", verdict="pass"}', values: 1x1}
      - {series: 'fabricwatch_baseline_last_run_timestamp_seconds{baseline="b"}', values: -950400x1}
      - {series: 'fabricwatch_baseline_verdict{baseline="c", verdict="error"}', values: 1x1}
      - {series: 'fabricwatch_baseline_last_run_timestamp_seconds{baseline="c"}', values: -950400x1}
    alert_rule_test:
      - alertname: BaselineUnchecked
        eval_time: 0s
        exp_alerts:
          - exp_labels: {severity: warning, baseline: a, verdict: not_comparable}
            exp_annotations:
              summary: The baseline check has no usable result.
              description: "The latest comparison with a ended as not_comparable."
              runbook: fabricwatch rules --runbook BaselineUnchecked
          - exp_labels: {severity: warning, baseline: b}
            exp_annotations:
              summary: The baseline check has no usable result.
              description: "The latest comparison with b is 11d 0h 0m 0s old."
              runbook: fabricwatch rules --runbook BaselineUnchecked
          - exp_labels: {severity: warning, baseline: c, verdict: error}
            exp_annotations:
              summary: The baseline check has no usable result.
              description: "The latest comparison with c ended as error."
              runbook: fabricwatch rules --runbook BaselineUnchecked

  - name: "BaselineUnchecked stays quiet: a pass nine days ago, or a regression"
    interval: 15s
    input_series:
      - {series: 'fabricwatch_baseline_verdict{baseline="a", verdict="pass"}', values: 1x1}
      - {series: 'fabricwatch_baseline_verdict{baseline="a", verdict="error"}', values: 0x1}
      - {series: 'fabricwatch_baseline_last_run_timestamp_seconds{baseline="a"}', values: -777600x1}
      - {series: 'fabricwatch_baseline_verdict{baseline="b", verdict="regression"}', values: 1x1}
      - {series: 'fabricwatch_baseline_last_run_timestamp_seconds{baseline="b"}', values: -86400x1}
    alert_rule_test:
      - {alertname: BaselineUnchecked, eval_time: 0s, exp_alerts: []}
