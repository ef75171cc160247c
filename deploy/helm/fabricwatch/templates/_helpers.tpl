{{/* Always holds "fabricwatch": the rules find the scrape job, which is named after the PodMonitor, by that word. */}}
{{- define "fabricwatch.name" -}}
{{- $release := .Release.Name | trunc 40 | trimSuffix "-" -}}
{{- contains "fabricwatch" $release | ternary $release (printf "%s-fabricwatch" $release) -}}
{{- end -}}

{{- define "fabricwatch.labels" -}}
app.kubernetes.io/name: fabricwatch
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{/* The templates below take a dict of root and component, which is "node" or "watcher". */}}

{{- define "fabricwatch.selector" -}}
{{ include "fabricwatch.labels" .root }}
app.kubernetes.io/component: {{ .component }}
{{- end -}}

{{- define "fabricwatch.settings" -}}
{{- $values := .root.Values -}}
{{- $settings := deepCopy $values.settings -}}
{{- $run := dict -}}
{{- $fleet := dict -}}
{{- if eq .component "node" -}}
  {{- $logs := dig "run" "logs" list $settings -}}
  {{- range $values.access.podLogs -}}
    {{- $logs = append $logs (printf "/var/log/pods/%s_*/*/*.log" .) -}}
  {{- end -}}
  {{- $run = dict "logs" $logs "sysfs_root" "/host/sys" -}}
  {{- with $values.access.kernelLog -}}
    {{- $_ := set $run "kernel_log" (printf "/host%s" .) -}}
  {{- end -}}
  {{- if $values.probe.enabled -}}
    {{- $_ := set $run "probe" "/host/probe-files" -}}
  {{- end -}}
{{- else -}}
  {{- /* A node's sources are not the watcher's. */ -}}
  {{- $_ := set $settings "run" (pick (get $settings "run" | default dict) "alertmanager") -}}
  {{- $run = dict "prometheus" $values.watcher.prometheus -}}
  {{- if $values.watcher.tokenSecret -}}
    {{- $_ := set $fleet "token" (dict "file" "/etc/fabricwatch/prometheus-token/token") -}}
  {{- end -}}
  {{- if $values.watcher.caSecret -}}
    {{- $_ := set $fleet "tls" (dict "ca_file" "/etc/fabricwatch/prometheus-ca/ca.crt") -}}
  {{- end -}}
{{- end -}}
{{- if $values.endpoint.serveEvidence -}}
  {{- $_ := set $run "serve_evidence" true -}}
{{- end -}}
{{- if $values.endpoint.tokenSecret -}}
  {{- $_ := set $run "token" (dict "file" "/etc/fabricwatch/token/token") -}}
{{- end -}}
{{- if $values.endpoint.tlsSecret -}}
  {{- $_ := set $run "tls" (dict "cert_file" "/etc/fabricwatch/tls/tls.crt" "key_file" "/etc/fabricwatch/tls/tls.key") -}}
{{- end -}}
{{- mergeOverwrite $settings (dict "run" $run "fleet" $fleet) | toToml -}}
{{- end -}}

{{- define "fabricwatch.pod" -}}
{{- $values := .root.Values -}}
{{- $node := eq .component "node" -}}
{{- $own := $node | ternary $values.daemonSet $values.watcher -}}
{{- $kernel := $node | ternary $values.access.kernelLog "" -}}
{{- /* Only root in a privileged container may open one of the host's devices. */ -}}
{{- $kmsg := eq $kernel "/dev/kmsg" -}}
{{- $user := $node | ternary ($kmsg | ternary 0 $values.daemonSet.runAsUser) 65532 | int -}}
{{- $logs := and $node $values.access.podLogs -}}
{{- $probed := and $node $values.probe.enabled -}}
{{- if not $values.image.repository -}}
  {{- fail "set image.repository to where you pushed the image built from deploy/Dockerfile" -}}
{{- end -}}
{{- $tag := $values.image.tag | default .root.Chart.Version -}}
{{- $image := printf "%s:%v" $values.image.repository (kindIs "string" $tag | ternary $tag (int64 $tag)) -}}
{{- $secrets := dict "token" $values.endpoint.tokenSecret "tls" $values.endpoint.tlsSecret -}}
{{- if not $node -}}
  {{- $secrets = merge $secrets (dict "prometheus-token" $own.tokenSecret "prometheus-ca" $own.caSecret) -}}
{{- end -}}
{{- $keys := dict "token" (list "token") "tls" (list "tls.crt" "tls.key") "prometheus-token" (list "token") "prometheus-ca" (list "ca.crt") -}}
metadata:
  labels:
    {{- include "fabricwatch.selector" . | nindent 4 }}
  annotations:
    checksum/settings: {{ include "fabricwatch.settings" . | sha256sum | quote }}
    {{- with $own.podAnnotations }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  automountServiceAccountToken: false
  # A Service named fabricwatch would otherwise set FABRICWATCH_* variables.
  enableServiceLinks: false
  {{- if and $node $values.access.hostNetwork }}
  hostNetwork: true
  dnsPolicy: ClusterFirstWithHostNet
  {{- end }}
  {{- if and $node $values.access.hostPID }}
  hostPID: true
  {{- end }}
  {{- range $key, $value := pick $own "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
  {{- if $value }}
  {{- dict $key $value | toYaml | nindent 2 }}
  {{- end }}
  {{- end }}
  {{- with $values.image.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
  securityContext:
    runAsNonRoot: {{ ne $user 0 }}
    runAsUser: {{ $user }}
    runAsGroup: 65532
    fsGroup: 65532
    {{- if $kernel }}
    # containerd lets root's group read pod logs, and Debian lets adm read the kernel's.
    supplementalGroups: [0, 4]
    {{- else if $logs }}
    # containerd lets root's group read pod logs.
    supplementalGroups: [0]
    {{- end }}
    seccompProfile: {type: RuntimeDefault}
  {{- if $probed }}
  initContainers:
    - name: place-probe
      image: {{ quote $image }}
      imagePullPolicy: {{ $values.image.pullPolicy }}
      # The library is renamed into place, since writing over one that jobs have loaded would crash them.
      command:
        - sh
        - -ec
        - |
          install -m 755 "$(fabricwatch probe path)" "/host/probe-library/.new"
          mv "/host/probe-library/.new" "/host/probe-library/libfabricwatch-probe.so"
          chmod 1777 "/host/probe-files"
      resources:
        {{- toYaml $own.resources | nindent 8 }}
      # Root owns the two folders.
      securityContext:
        runAsNonRoot: false
        runAsUser: 0
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: probe-library, mountPath: /host/probe-library}
        - {name: probe-files, mountPath: /host/probe-files}
  {{- end }}
  containers:
    - name: fabricwatch
      image: {{ quote $image }}
      imagePullPolicy: {{ $values.image.pullPolicy }}
      args:
        - run
        - --config=/etc/fabricwatch/settings/{{ .component }}.toml
        # One address, so that the host's network does not put it on the fabric too.
        - --listen=$(POD_IP):{{ $values.endpoint.port | int }}
        {{- if $node }}
        - --state-dir=/var/lib/fabricwatch
        {{- end }}
      env:
        - name: POD_IP
          valueFrom: {fieldRef: {fieldPath: status.podIP}}
        {{- if $node }}
        - name: FABRICWATCH_RUN__HOST
          valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
        {{- end }}
      ports:
        - name: fabricwatch
          containerPort: {{ $values.endpoint.port | int }}
      {{- range $probe, $failures := dict "livenessProbe" 6 "readinessProbe" 3 }}
      {{ $probe }}:
        httpGet:
          path: /healthz
          port: fabricwatch
          scheme: {{ empty $values.endpoint.tlsSecret | ternary "HTTP" "HTTPS" }}
        timeoutSeconds: 5
        failureThreshold: {{ $failures }}
      {{- end }}
      resources:
        {{- toYaml $own.resources | nindent 8 }}
      securityContext:
        privileged: {{ $kmsg }}
        allowPrivilegeEscalation: {{ $kmsg }}
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: settings, mountPath: /etc/fabricwatch/settings, readOnly: true}
        - {name: state, mountPath: /var/lib/fabricwatch}
        {{- range $name, $secret := $secrets }}
        {{- if $secret }}
        - {name: {{ $name }}, mountPath: /etc/fabricwatch/{{ $name }}, readOnly: true}
        {{- end }}
        {{- end }}
        {{- if $node }}
        - {name: sys, mountPath: /host/sys, readOnly: true}
        {{- end }}
        {{- if $logs }}
        - {name: pod-logs, mountPath: /var/log/pods, readOnly: true}
        {{- end }}
        {{- if $probed }}
        - {name: probe-files, mountPath: /host/probe-files, readOnly: true}
        {{- end }}
        {{- with $kernel }}
        - {name: kernel-log, mountPath: {{ $kmsg | ternary . (dir .) | printf "/host%s" | quote }}, readOnly: true}
        {{- end }}
        {{- with $own.extraVolumeMounts }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
  volumes:
    - name: settings
      configMap: {name: {{ include "fabricwatch.name" .root }}}
    - name: state
      emptyDir: {sizeLimit: 256Mi}
    {{- range $name, $secret := $secrets }}
    {{- if $secret }}
    - name: {{ $name }}
      secret:
        secretName: {{ quote $secret }}
        defaultMode: 288 # 0440
        items:
          {{- range get $keys $name }}
          - {key: {{ . }}, path: {{ . }}}
          {{- end }}
    {{- end }}
    {{- end }}
    {{- if $node }}
    - name: sys
      hostPath: {path: /sys, type: Directory}
    {{- end }}
    {{- if $logs }}
    - name: pod-logs
      hostPath: {path: /var/log/pods, type: Directory}
    {{- end }}
    {{- if $probed }}
    - name: probe-library
      hostPath: {path: {{ quote $values.probe.libraryPath }}, type: DirectoryOrCreate}
    - name: probe-files
      hostPath: {path: {{ quote $values.probe.filesPath }}, type: DirectoryOrCreate}
    {{- end }}
    {{- if $kmsg }}
    - name: kernel-log
      hostPath: {path: /dev/kmsg, type: CharDevice}
    {{- else if $kernel }}
    # The folder, so that the file is still seen after a rotation.
    - name: kernel-log
      hostPath: {path: {{ dir $kernel | quote }}, type: Directory}
    {{- end }}
    {{- with $own.extraVolumes }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end -}}
