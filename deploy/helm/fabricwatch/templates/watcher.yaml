{{- if .Values.watcher.prometheus }}
{{- $part := dict "root" . "component" "watcher" -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "fabricwatch.name" . }}-watcher
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "fabricwatch.selector" $part | nindent 4 }}
spec:
  replicas: {{ .Values.watcher.replicas | int }}
  selector:
    matchLabels:
      {{- include "fabricwatch.selector" $part | nindent 6 }}
  template:
    {{- include "fabricwatch.pod" $part | nindent 4 }}
{{- end }}
