# fabricwatch as a native sidecar (Kubernetes 1.29 or later). It shares the pod's network, so it can reach RAS.
# Replace both images. Copy the marked parts into your own job's pod template.
# The host's /sys needs Pod Security's privileged level. Without that mount it still sees logs, processes and RAS.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  template:
    metadata:
      labels:
        fabricwatch: sidecar # copy: the chart's podMonitor.sidecarNamespaces selects this
    spec:
      restartPolicy: Never
      shareProcessNamespace: true # copy: shows whether the ranks are still there
      initContainers:
        # Copy. It has no probe, since a startup or readiness probe would let it hold the job back.
        - name: fabricwatch
          image: FABRICWATCH_IMAGE
          restartPolicy: Always # starts before the trainer, and does not keep the Job from ending
          args:
            - run
            - --logs=/var/log/nccl/**/*.log
            - --ras=localhost:28028
            - --listen=$(POD_IP):9479 # not 9478, which the DaemonSet may hold on the host's network
            - --state-dir=/var/lib/fabricwatch
            - --sysfs-root=/host/sys # a container's own /sys has no RDMA counters
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: FABRICWATCH_RUN__HOST
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: FABRICWATCH_RUN__NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
          ports:
            - {name: fabricwatch, containerPort: 9479}
          resources:
            requests: {cpu: "1", memory: 512Mi} # equal to the limits, so a Guaranteed pod stays one
            limits: {cpu: "1", memory: 512Mi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: nccl-logs, mountPath: /var/log/nccl, readOnly: true}
            - {name: fabricwatch-state, mountPath: /var/lib/fabricwatch}
            - {name: host-sys, mountPath: /host/sys, readOnly: true}
      containers:
        - name: trainer
          image: TRAINER_IMAGE
          env: # copy
            - {name: NCCL_DEBUG, value: INFO}
            - {name: NCCL_DEBUG_FILE, value: /var/log/nccl/nccl.%h.%p.log}
          volumeMounts: # copy
            - {name: nccl-logs, mountPath: /var/log/nccl}
      volumes: # copy. No sizeLimit, since passing one would evict the job
        - {name: nccl-logs, emptyDir: {}}
        - {name: fabricwatch-state, emptyDir: {}}
        # Where Pod Security forbids this, leave it out together with its mount and --sysfs-root.
        - {name: host-sys, hostPath: {path: /sys, type: Directory}}
