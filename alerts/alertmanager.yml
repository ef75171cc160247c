# An example. Replace the addresses and the key, then check it: amtool check-config alertmanager.yml
route:
  receiver: chat
  # A fault on a thousand ports is one message.
  group_by: [alertname, job_id]
  group_wait: 30s
  group_interval: 5m
  repeat_interval: 4h
  routes:
    # The only page. Severity does not decide it: every other alert is this one's detail.
    - matchers: ['alertname="TrainingIncident"']
      receiver: pager
      group_wait: 10s
      repeat_interval: 1h

    # Healthy fabrics pause and mark too, so these are collected for longer.
    - matchers: ['alertname=~"PfcPauseFrames|EcnMarkingHigh|SwitchBufferHigh"']
      receiver: network
      group_wait: 2m
      group_interval: 30m
      repeat_interval: 12h

    - matchers: ['severity="info"']
      receiver: record-only

inhibit_rules:
  # A page makes the same job's other alerts redundant. They stay visible in the web interface.
  - source_matchers: ['alertname="TrainingIncident"', 'job_id!=""']
    target_matchers: ['alertname!="TrainingIncident"']
    equal: [job_id]

receivers:
  - name: pager
    pagerduty_configs:
      - url: https://pager.example.com/v2/enqueue
        routing_key: REPLACE_WITH_YOUR_KEY
        description: "{{ with index .Alerts 0 }}{{ or .Annotations.description .Annotations.summary }}{{ end }}"

  - name: chat
    webhook_configs:
      - url: https://chat.example.com/hooks/training
        max_alerts: 50

  - name: network
    webhook_configs:
      - url: https://chat.example.com/hooks/network
        max_alerts: 50

  - name: record-only
