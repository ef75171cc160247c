# An example. Replace the addresses and the key, then check it: amtool check-config alertmanager.yml
route:
  # For alerts from elsewhere: each of fabricwatch's has a route below.
  receiver: operator
  # A fault on a thousand ports is one message.
  group_by: [alertname, job_id]
  group_wait: 30s
  group_interval: 5m
  repeat_interval: 4h
  routes:
    # The only page. Severity does not decide it: every other alert is this one's detail.
    - matchers: ['alertname="TrainingIncident"']
      receiver: pager-operator
      # A verdict has settled before it pages, so waiting here would only delay it.
      group_wait: 1s
      repeat_interval: 1h
      routes:
        # A page also has the labels user, namespace and workload where they are known, to route it to a team:
        # - matchers: ['owner="job"', 'namespace="speech"']
        #   receiver: pager-speech

        # A fault of the program or its settings. Those of hardware and the network stay with the operator.
        - matchers: ['owner="job"']
          receiver: pager-job

    # Healthy fabrics pause and mark too, so these are collected for longer.
    - matchers: ['alertname=~"PfcPauseFrames|EcnMarkingHigh|SwitchBufferHigh"']
      receiver: network
      group_wait: 2m
      group_interval: 30m
      repeat_interval: 12h

    # Faults of a link, before they harm a job or where none runs.
    - matchers: ['alertname=~"Link(Down|Flapping|Errors)|RdmaRetransmissions|LosslessDrops|PfcStorm|TransmitWaitHigh"']
      receiver: network

    - matchers: ['alertname=~"SilentStall|StepTimeHigh|NodeLatencyVariance|CollectiveLatencyHigh|TailLatencyShift"']
      receiver: chat

    # The comparison runs weekly, and its result stands until the next one.
    - matchers: ['alertname=~"Baseline(Regression|Unchecked)"']
      receiver: operator
      repeat_interval: 24h

    - matchers: ['alertname=~"Fabricwatch(Down|Stuck|Blind)"']
      receiver: operator

    - matchers: ['alertname="DeviationRising"']
      receiver: record-only

inhibit_rules:
  # A page makes the same job's other alerts redundant. They stay visible in the web interface.
  - source_matchers: ['alertname="TrainingIncident"', 'job_id!=""']
    target_matchers: ['alertname!="TrainingIncident"']
    equal: [job_id]

  # Without a watcher, the sidecar that can name a culprit speaks for those that only see a stall.
  - source_matchers: ['alertname="TrainingIncident"', 'job_id!=""', 'culprit!=""']
    target_matchers: ['alertname="TrainingIncident"', 'culprit=""']
    equal: [job_id]

  # A watcher that sends here itself (--alertmanager) speaks for the sidecars and for the rules.
  - source_matchers: ['alertname="TrainingIncident"', 'view="fleet"']
    target_matchers: ['alertname="TrainingIncident"', 'view!="fleet"']
    equal: [job_id]

receivers:
  - name: pager-operator
    pagerduty_configs:
      - url: https://pager.example.com/v2/enqueue
        routing_key: REPLACE_WITH_YOUR_KEY
        description: &page >-
          {{ with index .Alerts 0 }}{{ or .Annotations.description .Annotations.summary }}
          {{ .Annotations.next_step }} Runbook: fabricwatch rules --runbook TrainingIncident{{ end }}

  - name: pager-job
    pagerduty_configs:
      - url: https://pager.example.com/v2/enqueue
        routing_key: REPLACE_WITH_THE_TRAINING_TEAMS_KEY
        description: *page

  - name: chat
    webhook_configs:
      - url: https://chat.example.com/hooks/training
        max_alerts: 50

  - name: network
    webhook_configs:
      - url: https://chat.example.com/hooks/network
        max_alerts: 50

  - name: operator
    webhook_configs:
      - url: https://chat.example.com/hooks/cluster
        max_alerts: 50

  - name: record-only
