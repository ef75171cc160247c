{{- if .Values.prometheusRule.enabled }}
{{- $changed := pick .Values.settings "pause" "ecn" "link" "latency" "buffer" "prometheus" | keys | sortAlpha }}
{{- if and $changed (not .Values.prometheusRule.rules) }}
{{- fail (printf "settings.%s also concerns the rules: give the output of `fabricwatch rules` with --set-file prometheusRule.rules=FILE" (first $changed)) }}
{{- end }}
{{- /* rules.yml is a link to alerts/rules.yml, which helm follows. */}}
{{- $rules := .Values.prometheusRule.rules | default (.Files.Get "rules.yml") | fromYaml }}
{{- if not $rules.groups }}
{{- fail "no rule groups in prometheusRule.rules, or in the chart's rules.yml: give the output of `fabricwatch rules`" }}
{{- end -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "fabricwatch.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- merge (dict) .Values.prometheusRule.labels (include "fabricwatch.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  {{- toYaml $rules | nindent 2 }}
{{- end }}
