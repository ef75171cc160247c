apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "fabricwatch.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "fabricwatch.labels" . | nindent 4 }}
data:
  node.toml: |
    {{- include "fabricwatch.settings" (dict "root" . "component" "node") | trim | nindent 4 }}
  {{- if .Values.watcher.prometheus }}
  watcher.toml: |
    {{- include "fabricwatch.settings" (dict "root" . "component" "watcher") | trim | nindent 4 }}
  {{- end }}
