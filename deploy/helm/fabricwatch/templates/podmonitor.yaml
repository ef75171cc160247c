{{- if .Values.podMonitor.enabled }}
{{- $endpoint := .Values.endpoint -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "fabricwatch.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- merge (dict) .Values.podMonitor.labels (include "fabricwatch.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "fabricwatch.labels" . | nindent 6 }}
  podMetricsEndpoints:
    - port: fabricwatch
      interval: {{ .Values.podMonitor.interval }}
      honorLabels: true
      {{- with $endpoint.tokenSecret }}
      authorization:
        credentials: {name: {{ quote . }}, key: token}
      {{- end }}
      {{- with $endpoint.tlsSecret }}
      scheme: https
      tlsConfig:
        {{- if not $endpoint.serverName }}
        {{- fail "set endpoint.serverName to a name in the certificate of endpoint.tlsSecret" }}
        {{- end }}
        serverName: {{ quote $endpoint.serverName }}
        ca:
          secret: {name: {{ quote . }}, key: ca.crt}
      {{- end }}
{{- with .Values.podMonitor.sidecarNamespaces }}
---
# Apart from the first, so that the token is never sent to a pod that a job's owner controls.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "fabricwatch.name" $ }}-sidecars
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- merge (dict) $.Values.podMonitor.labels (include "fabricwatch.labels" $ | fromYaml) | toYaml | nindent 4 }}
spec:
  namespaceSelector:
    matchNames: {{ toJson . }}
  selector:
    matchLabels: {fabricwatch: sidecar}
  podMetricsEndpoints:
    - port: fabricwatch
      interval: {{ $.Values.podMonitor.interval }}
      honorLabels: true
{{- end }}
{{- end }}
