image:
  # Required: where you pushed the image built from deploy/Dockerfile.
  repository: ""
  # The chart's version by default.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# What the DaemonSet may see of its node. Each one that is off shows as a blind spot.
access:
  # Pause counters, which come from the ethtool statistics of the node's interfaces.
  hostNetwork: false
  # Whether a job's processes are still there.
  hostPID: false
  # The namespaces whose pod logs are read, such as [training]. Logs that link to outside /var/log/pods, as
  # Docker's do, need that folder in daemonSet.extraVolumes too. A replaced pod reads the logs from their start.
  podLogs: []
  # The node's kernel log, for Xids and OOM kills. A file such as /var/log/kern.log needs no privilege.
  # /dev/kmsg is on every node, and makes the container privileged.
  kernelLog: ""

probe:
  # Places the NCCL plugin on each node and reads its files. Training pods must still load it: see docs/guides/kubernetes.md.
  enabled: false
  # Folders of the node. The second should be in memory.
  libraryPath: /var/lib/fabricwatch-probe
  filesPath: /dev/shm/fabricwatch-probe

# The settings file, as YAML. After changing a threshold, also give prometheusRule.rules.
# Of settings.run, the watcher gets only alertmanager.
settings: {}

# Its Secrets are read at start, so restart the pods after a renewal.
endpoint:
  port: 9478
  # An existing Secret whose key "token" every request but /healthz must carry.
  tokenSecret: ""
  # An existing Secret with tls.crt and tls.key, and with ca.crt for the PodMonitor.
  tlsSecret: ""
  # A name in that certificate. Prometheus checks it in place of the pod's address.
  serverName: ""
  # Quote log lines in /api/v1/status.
  serveEvidence: false

daemonSet:
  enabled: true
  # 0 where only root can read pod logs. That alone gives it no capabilities.
  runAsUser: 65532
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {cpu: "1", memory: 512Mi}
  nodeSelector: {}
  # A node that is tainted for its GPUs, or for a fault, must still be watched.
  tolerations:
    - operator: Exists
  affinity: {}
  priorityClassName: ""
  podAnnotations: {}
  # For NCCL_DEBUG_FILE or Inspector folders: mount them, and list their globs in settings.run.logs.
  extraVolumes: []
  extraVolumeMounts: []

watcher:
  # The URL of the Prometheus that scrapes the pods. Without it there is no watcher.
  prometheus: ""
  # Existing Secrets for reaching it, with the keys "token" and "ca.crt".
  tokenSecret: ""
  caSecret: ""
  replicas: 1
  resources:
    requests: {cpu: 250m, memory: 256Mi}
    limits: {cpu: "2", memory: 2Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  podAnnotations: {}

# These two need the Prometheus Operator. Give them the labels that your Prometheus selects.
podMonitor:
  enabled: true
  labels: {}
  interval: 5s
  # Other namespaces, whose training pods have the native sidecar.
  sidecarNamespaces: []

prometheusRule:
  enabled: true
  labels: {}
  # The output of `fabricwatch rules`, given with --set-file. alerts/rules.yml by default.
  rules: ""
