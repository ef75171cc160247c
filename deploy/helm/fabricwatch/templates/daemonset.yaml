{{- if .Values.daemonSet.enabled }}
{{- $part := dict "root" . "component" "node" -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "fabricwatch.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "fabricwatch.selector" $part | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "fabricwatch.selector" $part | nindent 6 }}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 10%}
  template:
    {{- include "fabricwatch.pod" $part | nindent 4 }}
{{- end }}
