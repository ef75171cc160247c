# Written by `fabricwatch rules`. To change a threshold, change the settings and run it again.
# Needs Prometheus 2.42 or later, and at least four scrapes in every 60 s.
groups:

  # Needs sidecars that read the job's logs. Keep the rules in one group, in this order.
  - name: fabricwatch-page
    interval: 2s
    rules:
      # While a watcher has a verdict only that counts. Without one the sidecars' do, unless one of
      # them sees progress, or knows why the others hear nothing.
      - record: fabricwatch:incident:sidecars
        expr: |-
          fabricwatch_incident
          unless on () max_over_time(fabricwatch_fleet_up[60s]) == 1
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

      # The incidents that should page now. The watcher says ahead which hangs will, and the
      # sidecars' fresher series say when. A sidecar that can name a culprit speaks for those that
      # cannot, and they wait a scrape for it.
      - record: fabricwatch:incident:due
        expr: |-
          max without (severity) (
            fabricwatch_fleet_incident{severity="critical"} == 1
            or (
              fabricwatch_fleet_incident_pages_after_seconds
                <= on (job_id) group_left () min by (job_id) (fabricwatch_job_silence_seconds)
              unless on (job_id) fabricwatch_job_end_timestamp_seconds
            )
            or fabricwatch:incident:sidecars{severity="critical", culprit!=""}
            or on (job_id, state) (
              fabricwatch:incident:sidecars{culprit!="", state="stopped"}
              and on (job_id, state) fabricwatch:incident:sidecars{severity="critical"}
            )
            or on (job_id, state) (
              fabricwatch:incident:sidecars{severity="critical"}
              and ignoring (severity) fabricwatch_incident offset 6s
            )
          )

      # The only alert that should page. It keeps the labels that it opened with, and its
      # annotations follow the verdict. It outlasts its incident by a window, since a failed scrape
      # would page twice, unless the job has ended and whoever reported it is still answering.
      - alert: TrainingIncident
        expr: |-
          max by (job_id, state, cause, reason, culprit, host, owner, action, workload, namespace, user) (
            ALERTS{alertname="TrainingIncident", alertstate="firing"}
            and on (job_id, state) (
              fabricwatch:incident:due
              or (
                max_over_time(fabricwatch:incident:due[60s])
                unless (
                  max_over_time(fabricwatch:incident:due[60s])
                  and on (job_id) fabricwatch_job_end_timestamp_seconds
                  and on (instance) (fabricwatch_last_evaluation_timestamp_seconds or fabricwatch_fleet_up == 1)
                )
              )
            )
            or on (job_id, state) label_replace(label_replace(fabricwatch:incident:due, "host", "$1", "culprit_host", "(.*)"), "namespace", "$1", "job_namespace", "(.*)")
          )
        labels:
          severity: critical
        annotations:
          summary: "A training job has a critical incident."
          description: >-
            {{- $now := $labels }}
            {{- with printf "fabricwatch:incident:due{job_id=%q,state=%q}" $labels.job_id $labels.state | query }}
            {{- $now = (first .).Labels }}
            {{- range . }}{{ if eq .Labels.culprit $labels.culprit }}{{ $now = .Labels }}{{ end }}{{ end }}
            {{- end }}
            {{- $pids := printf "fabricwatch_incident_pid{job_id=%q,culprit=%q}" $labels.job_id $now.culprit
            | printf "max by (rank, culprit_pod) (%s)" | query | sortByLabel "rank" -}}
            {{ with $labels.job_id }}Job {{ . }}
            {{- with printf "topk(1, fabricwatch_job_info{job_id=%q,workload!=''})" . | query }}
            ({{ . | first | label "workload" }}){{ end }}{{ else }}The fabric{{ end }}: {{ $now.cause }},
            {{ with $now.culprit }}caused by {{ . }}{{ else }}with no proven culprit{{ end }}.
            {{- with $now.reason }} Reason: {{ . }}
            {{- with $pids }}{{ with first . | label "culprit_pod" }}; pod {{ . }}{{ end }}; pid
            {{- range $at, $pid := . }}{{ if $at }},{{ end }} {{ printf "%.0f" $pid.Value }}{{ end }}
            {{- end }}.{{ end }}
          next_step: >-
            {{- $now := $labels }}
            {{- with printf "fabricwatch:incident:due{job_id=%q,state=%q}" $labels.job_id $labels.state | query }}
            {{- $now = (first .).Labels }}
            {{- range . }}{{ if eq .Labels.culprit $labels.culprit }}{{ $now = .Labels }}{{ end }}{{ end }}
            {{- end }}
            {{- $pids := printf "fabricwatch_incident_pid{job_id=%q,culprit=%q}" $labels.job_id $now.culprit
            | printf "max by (rank, culprit_pod) (%s)" | query | sortByLabel "rank" -}}
            {{- with $now.next_step }}
            {{- if $pids }}{{ reReplaceAll "--pid PID" (first $pids | value | printf "--pid %.0f") . }}
            {{- else }}{{ . }}{{ end }}
            {{- else }}
            {{- if eq $now.cause "rank_missing" }}Take that rank's stack with py-spy dump --native. The other ranks are only waiting.{{ end }}
            {{- if eq $now.cause "rank_crashed" }}Read the end of that rank's output and its host's kernel log.{{ end }}
            {{- if eq $now.cause "collective_mismatch" }}Find the branch or the shape that differs between ranks.{{ end }}
            {{- if eq $now.cause "link_fault" }}Drain that host, and check its port, cable and switch port.{{ end }}
            {{- if eq $now.cause "transport_error" }}Check that every peer was alive, and test the hosts against a third with ib_write_bw.{{ end }}
            {{- if eq $now.cause "misconfiguration" }}Run fabricwatch diagnose on the job's logs: it names the setting.{{ end }}
            {{- if eq $now.cause "checkpoint" }}Check the storage that the checkpoint goes to.{{ end }}
            {{- if eq $now.cause "unknown" }}Run fabricwatch diagnose on the job's logs while it hangs: it says what to collect.{{ end }}
            {{- if eq $now.cause "compute_straggler" }}Check that GPU for throttling, and its host for a busy CPU. Drain it if it stays slow.{{ end }}
            {{- if eq $now.cause "workload_imbalance" }}Balance the work. No host is at fault.{{ end }}
            {{- if eq $now.cause "network_congestion" }}Look for incast and uneven hashing towards that port.{{ end }}
            {{- if eq $now.cause "pfc_storm" }}Check that host's NIC and PCIe link, and drain it if it goes on sending pause.{{ end }}
            {{- if eq $now.cause "checkpoint_contention" }}Move storage traffic off the training fabric, or stagger the saves.{{ end }}
            {{- if eq $now.cause "unexplained_slowdown" }}Run fabricwatch diagnose on the job's logs: it gives the first slow step, and what began then.{{ end }}
            {{- end }}
          runbook: fabricwatch rules --runbook TrainingIncident

  # Needs sidecars that read the job's logs.
  - name: fabricwatch-jobs
    rules:
      # One node going quiet while another goes on is no stall.
      - alert: SilentStall
        expr: |-
          min by (job_id) (fabricwatch_job_silence_seconds)
          and
          min by (job_id) (fabricwatch_job_silence_seconds - fabricwatch_job_stall_limit_seconds) > 0
        labels:
          severity: warning
        annotations:
          summary: "A training job has stopped making progress."
          description: >-
            Job {{ $labels.job_id }} has shown no progress on any node for {{ $value | humanizeDuration }}.
          runbook: fabricwatch rules --runbook SilentStall

      # The sidecar that reads the step lines decides, since only it sees batch sizes, saves and
      # evaluation.
      - alert: StepTimeHigh
        expr: |-
          max by (job_id) (fabricwatch_job_step_loss_ratio) > 0
        labels:
          severity: warning
        annotations:
          summary: "A training job's steps have become slower."
          description: >-
            Job {{ $labels.job_id }} loses {{ $value | humanizePercentage }} of its time to slow steps.
          runbook: fabricwatch rules --runbook StepTimeHigh

      - alert: DeviationRising
        expr: |-
          max by (job_id) (fabricwatch_drift_score) > 1
        labels:
          severity: info
        annotations:
          summary: "A training job is drifting from its baseline."
          description: >-
            The drift score of job {{ $labels.job_id }} is {{ $value | printf "%.2f" }} times its threshold.
          runbook: fabricwatch rules --runbook DeviationRising

  # Needs Inspector records from two or more nodes. Keep the rules in one group, in this order.
  - name: fabricwatch-latency
    interval: 30s
    rules:
      # Time per call of the host's latest rank. Time includes waiting, so latest is shortest. Sends
      # and receives do not involve every rank, and cannot be compared.
      - record: fabricwatch:collective_seconds:host
        expr: |-
          min by (job_id, comm, op, host) (
            rate(fabricwatch_collective_duration_seconds_sum{op!~"Send|Recv"}[60s])
            / (rate(fabricwatch_collective_duration_seconds_count[60s]) > 0)
          )

      # The median of all hosts but the shortest: absent for one host, and unmoved by an early one.
      - record: fabricwatch:collective_seconds:peers
        expr: |-
          quantile by (job_id, comm, op) (0.5,
            fabricwatch:collective_seconds:host
            unless bottomk by (job_id, comm, op) (1, fabricwatch:collective_seconds:host)
          )

      # The share of wall time that the others wait for the host.
      - record: fabricwatch:lateness_share:host
        expr: |-
          (fabricwatch:collective_seconds:peers - on (job_id, comm, op) group_right () fabricwatch:collective_seconds:host)
          * max by (job_id, comm, op, host) (rate(fabricwatch_collective_duration_seconds_count[60s]))

      # The share of wall time in all communicators together. Here `comm` groups replicas.
      - record: fabricwatch:communication_share:host
        expr: |-
          min by (job_id, comm, host) (rate(fabricwatch_rank_communication_seconds_total[60s]))

      # How much less the host communicates than its replicas. Near 0 if it only passes a delay on.
      - record: fabricwatch:own_delay_share:host
        expr: |-
          quantile by (job_id, comm) (0.5,
            fabricwatch:communication_share:host
            unless bottomk by (job_id, comm) (1, fabricwatch:communication_share:host)
          )
          - on (job_id, comm) group_right () fabricwatch:communication_share:host

      # One late step stays in the range for a whole window, so lateness has to outlast two.
      - alert: NodeLatencyVariance
        expr: |-
          max by (job_id, host) (
            1 - fabricwatch:collective_seconds:host / on (job_id, comm, op) group_left () fabricwatch:collective_seconds:peers
              > 0.15
            and fabricwatch:lateness_share:host > 0.02
            and fabricwatch:lateness_share:host / 2
              <= on (job_id, host) group_left () max by (job_id, host) (fabricwatch:own_delay_share:host)
          )
        for: 120s
        labels:
          severity: warning
        annotations:
          summary: "One node keeps the others waiting."
          description: >-
            {{ $labels.host }} arrives late in job {{ $labels.job_id }}: its time in a collective is
            {{ $value | humanizePercentage }} shorter than that of the peers that wait for it.
          runbook: fabricwatch rules --runbook NodeLatencyVariance

      # The transfer is the minimum over all ranks. A partial view takes waiting for slowness, so
      # this needs two nodes, and a ratio from every sidecar that times the operation.
      - alert: CollectiveLatencyHigh
        expr: |-
          max by (job_id, op) (
            min by (job_id, comm, op) (fabricwatch_collective_transfer_ratio) > 1.5
            and (
              count by (job_id, comm, op) (fabricwatch_collective_transfer_ratio) > 1
              or count by (job_id, comm, op) (
                count by (job_id, comm, op, host) (fabricwatch_collective_duration_seconds_count)
              ) > 1
            )
            unless on (job_id, comm, op) (
              fabricwatch_collective_duration_seconds_count
              unless on (instance, job_id, comm, op) fabricwatch_collective_transfer_ratio
            )
          )
        labels:
          severity: warning
        annotations:
          summary: "A collective is slow on every node."
          description: >-
            {{ $labels.op }} in job {{ $labels.job_id }} takes {{ $value | printf "%.2f" }} times
            its baseline, waiting excluded; the limit is 1.5.
          runbook: fabricwatch rules --runbook CollectiveLatencyHigh

      - alert: TailLatencyShift
        expr: |-
          max by (job_id, op) (fabricwatch_collective_tail_ratio) > 0.001
        labels:
          severity: warning
        annotations:
          summary: "A collective's slowest transfers have become slower."
          description: >-
            At least {{ $value | humanizePercentage }} of {{ $labels.op }} transfers in job {{ $labels.job_id }}
            are well above the baseline's p99.9.
          runbook: fabricwatch rules --runbook TailLatencyShift

  # Needs sidecars that read NIC counters or switch telemetry. Keep the rules in this order.
  - name: fabricwatch-fabric
    interval: 30s
    rules:
      # delta() takes a reset for no rise, in one pass over the most numerous series.
      - record: fabricwatch:pause_frames:rise
        expr: |-
          max by (host, device, port, switch_port, queue, direction, priority) (
            round(delta(fabricwatch_pause_frames_total[60s]) > 0)
          )

      - record: fabricwatch:paused_share:port
        expr: |-
          max by (host, device, port, switch_port, queue, direction, priority) (
            clamp_max(rate(fabricwatch_pause_seconds_total[60s]) > 0, 1)
          )

      # The value's whole part is the frames, and its fraction the share of time paused: a query in
      # the template would run for each of thousands of alerts.
      - alert: PfcPauseFrames
        expr: |-
          fabricwatch:pause_frames:rise
          + clamp_max(fabricwatch:paused_share:port, 0.999999)
          or fabricwatch:pause_frames:rise
        keep_firing_for: 30s
        labels:
          severity: warning
        annotations:
          summary: "Pause frames are rising on a port."
          description: >-
            {{ if $labels.switch_port }}{{ $labels.switch_port }}
            {{- else }}{{ $labels.host }} {{ $labels.device }} port {{ $labels.port }}{{ end }}
            {{- with $labels.queue }} queue {{ . }}{{ end }}
            {{- $both := printf "%.6f" $value }}{{ $share := reReplaceAll "^[0-9]+" "0" $both }}
            {{ if eq $labels.direction "tx" }}sent{{ else }}received{{ end }}
            {{ reReplaceAll "[.].*" "" $both }} pause frames{{ with $labels.priority }} at priority {{ . }}{{ end }}
            in 60s.
            {{- if ne $share "0.000000" }} Paused {{ humanizePercentage $share }} of the time.{{ end }}
          runbook: fabricwatch rules --runbook PfcPauseFrames

      - alert: PfcStorm
        expr: |-
          fabricwatch:paused_share:port > 0.5
          or max by (host, device, port, switch_port, queue) (
            fabricwatch_pfc_watchdog_stormed == 1
            or (
              fabricwatch_pfc_watchdog_events_total
              - min_over_time(fabricwatch_pfc_watchdog_events_total[60s])
            ) > 0
          )
        keep_firing_for: 30s
        labels:
          severity: warning
        annotations:
          summary: "A port is in a pause storm."
          description: >-
            {{ if $labels.switch_port }}{{ $labels.switch_port }}
            {{- else }}{{ $labels.host }} {{ $labels.device }} port {{ $labels.port }}{{ end }}
            {{- with $labels.queue }} queue {{ . }}{{ end }}
            {{- if $labels.direction }}
            {{ if eq $labels.direction "tx" }}pauses its neighbour{{ else }}is paused{{ end }}
            {{ $value | humanizePercentage }} of the time.
            {{- else }}: the PFC watchdog has fired.{{ end }}
          runbook: fabricwatch rules --runbook PfcStorm

      - alert: EcnMarkingHigh
        expr: |-
          max by (host, device, port, switch_port, queue) (
            (
              increase(fabricwatch_ecn_marked_packets_total[60s])
              and changes(fabricwatch_ecn_marked_packets_total[60s]) > resets(fabricwatch_ecn_marked_packets_total[60s])
            )
            / (increase(fabricwatch_ecn_observed_packets_total[60s]) >= 10000)
            > 0.001
          )
        keep_firing_for: 30s
        labels:
          severity: warning
        annotations:
          summary: "Too many packets carry an ECN mark."
          description: >-
            {{ if $labels.switch_port }}{{ $labels.switch_port }}
            {{- else }}{{ $labels.host }} {{ $labels.device }} port {{ $labels.port }}{{ end }}
            {{- with $labels.queue }} queue {{ . }}{{ end }}:
            {{ $value | humanizePercentage }} of packets were marked in 60s; the limit is 0.1%.
          runbook: fabricwatch rules --runbook EcnMarkingHigh

      - alert: SwitchBufferHigh
        expr: |-
          max by (switch_port, queue) (
            fabricwatch_switch_queue_peak_bytes > 0.8 * (fabricwatch_switch_queue_capacity_bytes > 0)
            or (
              fabricwatch_switch_queue_peak_bytes > 4194304
              unless fabricwatch_switch_queue_capacity_bytes > 0
            )
          )
        for: 10s
        keep_firing_for: 30s
        labels:
          severity: warning
        annotations:
          summary: "A switch queue stays nearly full."
          description: >-
            {{ $labels.switch_port }}{{ with $labels.queue }} queue {{ . }}{{ end }}
            peaks at {{ $value | humanize1024 }}B.
          runbook: fabricwatch rules --runbook SwitchBufferHigh

  # Needs sidecars that read NIC counters or switch telemetry. Keep the rules in this order.
  - name: fabricwatch-links
    interval: 30s
    rules:
      - alert: LinkDown
        expr: |-
          min by (host, device, port, switch_port, queue) (fabricwatch_link_up) == 0
        labels:
          severity: warning
        annotations:
          summary: "A link in use is down."
          description: >-
            {{ if $labels.switch_port }}{{ $labels.switch_port }}
            {{- else }}{{ $labels.host }} {{ $labels.device }} port {{ $labels.port }}{{ end }}
            {{- with $labels.queue }} queue {{ . }}{{ end }} is down.
          runbook: fabricwatch rules --runbook LinkDown

      # Subtracts the minimum, since increase() extrapolates and could make two events of one.
      - alert: LinkFlapping
        expr: |-
          max by (host, device, port, switch_port, queue) (
            fabricwatch_link_downs_total
            - min_over_time(fabricwatch_link_downs_total[600s])
          ) >= 2
        keep_firing_for: 60s
        labels:
          severity: warning
        annotations:
          summary: "A link keeps going down."
          description: >-
            {{ if $labels.switch_port }}{{ $labels.switch_port }}
            {{- else }}{{ $labels.host }} {{ $labels.device }} port {{ $labels.port }}{{ end }}
            {{- with $labels.queue }} queue {{ . }}{{ end }} went down {{ $value }} times in 600s.
          runbook: fabricwatch rules --runbook LinkFlapping

      - alert: LinkErrors
        expr: |-
          max by (host, device, port, switch_port, queue, counter) (
            fabricwatch_link_errors_total
            - min_over_time(fabricwatch_link_errors_total[60s])
          ) > 0
        keep_firing_for: 60s
        labels:
          severity: warning
        annotations:
          summary: "A link is corrupting data."
          description: >-
            {{ if $labels.switch_port }}{{ $labels.switch_port }}
            {{- else }}{{ $labels.host }} {{ $labels.device }} port {{ $labels.port }}{{ end }}
            {{- with $labels.queue }} queue {{ . }}{{ end }}:
            {{ $labels.counter }} rose by {{ $value | printf "%.0f" }} in 60s.
          runbook: fabricwatch rules --runbook LinkErrors

      # Every timeout counts. Plain retransmits count only as a share of the packets.
      - alert: RdmaRetransmissions
        expr: |-
          max by (host, device, port, switch_port, queue, counter) (
            (
              fabricwatch_rdma_retransmissions_total
              - min_over_time(fabricwatch_rdma_retransmissions_total[60s])
            ) > 0
            unless (
              fabricwatch_rdma_retransmissions_total{counter="retransmits"}
              - min_over_time(fabricwatch_rdma_retransmissions_total{counter="retransmits"}[60s])
            ) <= 0.0001 * 100000
            unless (
              fabricwatch_rdma_retransmissions_total{counter="retransmits"}
              - min_over_time(fabricwatch_rdma_retransmissions_total{counter="retransmits"}[60s])
            ) <= ignoring (counter) group_left () 0.0001 * (
              fabricwatch_rdma_received_packets_total
              - min_over_time(fabricwatch_rdma_received_packets_total[60s])
            )
          )
        keep_firing_for: 60s
        labels:
          severity: warning
        annotations:
          summary: "A NIC has to send packets again."
          description: >-
            {{ if $labels.switch_port }}{{ $labels.switch_port }}
            {{- else }}{{ $labels.host }} {{ $labels.device }} port {{ $labels.port }}{{ end }}
            {{- with $labels.queue }} queue {{ . }}{{ end }}:
            {{ $labels.counter }} rose by {{ $value | printf "%.0f" }} in 60s.
          runbook: fabricwatch rules --runbook RdmaRetransmissions

      - alert: LosslessDrops
        expr: |-
          max by (host, device, port, switch_port, queue, priority) (
            fabricwatch_lossless_drops_total
            - min_over_time(fabricwatch_lossless_drops_total[60s])
          ) > 0
        keep_firing_for: 60s
        labels:
          severity: warning
        annotations:
          summary: "A lossless class is dropping packets."
          description: >-
            {{ if $labels.switch_port }}{{ $labels.switch_port }}
            {{- else }}{{ $labels.host }} {{ $labels.device }} port {{ $labels.port }}{{ end }}
            {{- with $labels.queue }} queue {{ . }}{{ end }}
            dropped {{ $value | printf "%.0f" }} packets{{ with $labels.priority }} at priority {{ . }}{{ end }}
            in 60s.
          runbook: fabricwatch rules --runbook LosslessDrops

      # Ticks a second. A tick's length is the vendor's own, so NICs and switches are judged apart.
      - record: fabricwatch:transmit_wait:port
        expr: |-
          label_replace(
            label_replace(
              max by (host, device, port, switch_port, queue) (rate(fabricwatch_transmit_wait_ticks_total[60s])),
              "kind", "nic", "switch_port", ""
            ),
            "kind", "switch", "switch_port", ".+"
          )

      # Idle ports never wait, and would make every busy one stand out.
      - record: fabricwatch:transmit_wait:busy
        expr: |-
          fabricwatch:transmit_wait:port and on (host, device, port, switch_port, queue) rate(fabricwatch_rdma_transmitted_bytes_total[60s]) > 100000
          or fabricwatch:transmit_wait:port > 0 unless on (host, device, port, switch_port, queue) fabricwatch_rdma_transmitted_bytes_total

      # The median of all busy ports but the highest.
      - record: fabricwatch:transmit_wait:peers
        expr: |-
          quantile by (kind) (0.5, fabricwatch:transmit_wait:busy unless topk by (kind) (1, fabricwatch:transmit_wait:busy))
          and count by (kind) (fabricwatch:transmit_wait:busy) > 3

      # The past of a port with too few peers.
      - record: fabricwatch:transmit_wait:alone
        expr: |-
          fabricwatch:transmit_wait:busy > 0 unless on (kind) fabricwatch:transmit_wait:peers

      # One burst stays in the range for a window, so the wait has to outlast it.
      - alert: TransmitWaitHigh
        expr: |-
          max by (host, device, port, switch_port, queue) (
            fabricwatch:transmit_wait:port > on (kind) group_left () 10 * fabricwatch:transmit_wait:peers
            or (
              fabricwatch:transmit_wait:port > 10 * quantile_over_time(0.5, fabricwatch:transmit_wait:alone[1d] offset 60s)
              and count_over_time(fabricwatch:transmit_wait:alone[1d] offset 60s) >= 10
              unless on (kind) fabricwatch:transmit_wait:peers
            )
          ) >= 1000000
        for: 60s
        keep_firing_for: 60s
        labels:
          severity: warning
        annotations:
          summary: "A port waits unusually long for credit to send."
          description: >-
            {{ if $labels.switch_port }}{{ $labels.switch_port }}
            {{- else }}{{ $labels.host }} {{ $labels.device }} port {{ $labels.port }}{{ end }}
            {{- with $labels.queue }} queue {{ . }}{{ end }}
            waits {{ $value | humanize }} ticks a second, over 10 times the usual.
          runbook: fabricwatch rules --runbook TransmitWaitHigh

  # Needs `fabricwatch baseline compare --textfile`, and node_exporter to serve the file.
  - name: fabricwatch-baseline
    rules:
      - alert: BaselineRegression
        expr: |-
          max without (verdict) (fabricwatch_baseline_verdict{verdict="regression"}) == 1
        labels:
          severity: warning
        annotations:
          summary: "The cluster is slower than its baseline."
          description: >-
            The latest comparison with {{ $labels.baseline }} found a slower sweep, or wrong values.
          runbook: fabricwatch rules --runbook BaselineRegression

      - alert: BaselineUnchecked
        expr: |-
          fabricwatch_baseline_verdict{verdict!~"pass|regression"} == 1
          or ignoring (verdict)
          time() - fabricwatch_baseline_last_run_timestamp_seconds > 10 * 86400
        labels:
          severity: warning
        annotations:
          summary: "The baseline check has no usable result."
          description: >-
            The latest comparison with {{ $labels.baseline }}
            {{ with $labels.verdict }}ended as {{ . }}{{ else }}is {{ $value | humanizeDuration }} old{{ end }}.
          runbook: fabricwatch rules --runbook BaselineUnchecked

  # Watches the sidecars themselves.
  - name: fabricwatch-sidecar
    rules:
      - alert: FabricwatchDown
        expr: |-
          up{job=~".*fabricwatch.*"} == 0
        for: 120s
        labels:
          severity: warning
        annotations:
          summary: "A fabricwatch sidecar cannot be scraped."
          description: >-
            {{ $labels.instance }} does not answer, so faults on its node go unseen.
          runbook: fabricwatch rules --runbook FabricwatchDown

      # Asks whether the stamp moves, not how old it is, so a node's wrong clock does not fire it.
      - alert: FabricwatchStuck
        expr: |-
          changes(fabricwatch_last_evaluation_timestamp_seconds[60s]) == 0
          and count_over_time(fabricwatch_last_evaluation_timestamp_seconds[60s]) > 1
        for: 120s
        labels:
          severity: warning
        annotations:
          summary: "A fabricwatch sidecar has stopped evaluating."
          description: >-
            {{ $labels.instance }} answers scrapes, but its main loop stands still and its metrics are old.
          runbook: fabricwatch rules --runbook FabricwatchStuck

      # Many healthy sites have no timing, pause or ECN signal, so those do not fire.
      - alert: FabricwatchBlind
        expr: |-
          fabricwatch_blind{signal=~"everything|progress|backlog"} == 1 or fabricwatch_source_up == 0
          or fabricwatch_fleet_up == 0
        for: 600s
        labels:
          severity: warning
        annotations:
          summary: "A fabricwatch sidecar cannot see."
          description: >-
            {{ $labels.instance }} {{ if $labels.source }}cannot read its {{ $labels.source }} source
            {{- with $labels.target }} {{ . }}{{ end }}.
            {{- else if eq $labels.signal "progress" }}sees a job but no sign of progress, and would miss a stall.
            {{- else if eq $labels.signal "backlog" }}is behind in reading a log, and would miss a stall of its job.
            {{- else if $labels.signal }}has recognised no job log and no counter.
            {{- else }}is a watcher with no whole answer from Prometheus, so the sidecars page alone.{{ end }}
          runbook: fabricwatch rules --runbook FabricwatchBlind

  # For nodes with no sidecar. Pauses need --collector.ethtool; ECN needs node_exporter 1.11.
  - name: fabricwatch-node-exporter
    interval: 30s
    rules:
      # mlx5, bnxt_en, ice and ionic put the direction and the priority in the counter's name.
      - record: fabricwatch:ethtool_pause_frames:total
        expr: |-
          label_replace(
            label_replace(
              {__name__=~"node_ethtool_(received|transmitted)_(prio._pause|pfc_ena_frames_pri.|priority_._xoff_nic)|node_ethtool_frames_(received|transmitted)_pripause"},
              "direction", "${1}x", "__name__", ".*_(r|t)(?:eceived|ransmitted)_.*"
            ),
            "priority", "$1", "__name__", ".*_pri(?:o|ority_)?([0-7]).*"
          )

      - alert: PfcPauseFrames
        expr: |-
          fabricwatch:ethtool_pause_frames:total
          - fabricwatch:ethtool_pause_frames:total offset 60s > 0
        keep_firing_for: 30s
        labels:
          severity: warning
          exporter: node_exporter
        annotations:
          summary: "Pause frames are rising on a port."
          description: >-
            {{ $labels.instance }} {{ $labels.device }}{{ with $labels.port }} port {{ . }}{{ end }}
            {{ if eq $labels.direction "tx" }}sent{{ else }}received{{ end }}
            {{ $value | printf "%.0f" }} pause frames{{ with $labels.priority }} at priority {{ . }}{{ end }}
            in 60s.
          runbook: fabricwatch rules --runbook PfcPauseFrames

      - alert: EcnMarkingHigh
        expr: |-
          (
            increase(node_infiniband_np_ecn_marked_roce_packets_received_total[60s])
            and changes(node_infiniband_np_ecn_marked_roce_packets_received_total[60s]) > resets(node_infiniband_np_ecn_marked_roce_packets_received_total[60s])
          )
          / (increase(node_infiniband_port_packets_received_total[60s]) >= 10000)
          > 0.001
        keep_firing_for: 30s
        labels:
          severity: warning
          exporter: node_exporter
        annotations:
          summary: "Too many packets carry an ECN mark."
          description: >-
            {{ $labels.instance }} {{ $labels.device }}{{ with $labels.port }} port {{ . }}{{ end }}:
            {{ $value | humanizePercentage }} of packets were marked in 60s; the limit is 0.1%.
          runbook: fabricwatch rules --runbook EcnMarkingHigh

  # For nodes with no sidecar. The ECN counters are those of mlx5, bnxt_re and ionic.
  - name: fabricwatch-rdma-exporter
    interval: 30s
    rules:
      - alert: PfcPauseFrames
        expr: |-
          increase(rdma_roce_pfc_pause_frames_total[60s])
          and changes(rdma_roce_pfc_pause_frames_total[60s]) > resets(rdma_roce_pfc_pause_frames_total[60s])
        keep_firing_for: 30s
        labels:
          severity: warning
          exporter: rdma_exporter
        annotations:
          summary: "Pause frames are rising on a port."
          description: >-
            {{ $labels.instance }} {{ $labels.device }}{{ with $labels.port }} port {{ . }}{{ end }}
            {{ if eq $labels.direction "tx" }}sent{{ else }}received{{ end }}
            {{ $value | printf "%.0f" }} pause frames{{ with $labels.priority }} at priority {{ . }}{{ end }}
            in 60s.
          runbook: fabricwatch rules --runbook PfcPauseFrames

      - alert: EcnMarkingHigh
        expr: |-
          (
            increase(rdma_np_ecn_marked_roce_packets_total[60s])
            and changes(rdma_np_ecn_marked_roce_packets_total[60s]) > resets(rdma_np_ecn_marked_roce_packets_total[60s])
            or
            increase(rdma_rx_ecn_marked_pkts_total[60s])
            and changes(rdma_rx_ecn_marked_pkts_total[60s]) > resets(rdma_rx_ecn_marked_pkts_total[60s])
            or
            increase(rdma_rx_rdma_ecn_pkts_total[60s])
            and changes(rdma_rx_rdma_ecn_pkts_total[60s]) > resets(rdma_rx_rdma_ecn_pkts_total[60s])
          )
          / ((
            increase(rdma_rx_roce_only_pkts_total[60s])
            or increase(rdma_rx_rdma_ucast_pkts_total[60s])
            or increase(rdma_port_rcv_packets_total[60s])
            or increase(rdma_rx_pkts_total[60s])
          ) >= 10000)
          > 0.001
        keep_firing_for: 30s
        labels:
          severity: warning
          exporter: rdma_exporter
        annotations:
          summary: "Too many packets carry an ECN mark."
          description: >-
            {{ $labels.instance }} {{ $labels.device }}{{ with $labels.port }} port {{ . }}{{ end }}:
            {{ $value | humanizePercentage }} of packets were marked in 60s; the limit is 0.1%.
          runbook: fabricwatch rules --runbook EcnMarkingHigh
