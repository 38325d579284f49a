{{- $name := include "tokenloom.name" . }}
{{- if .Values.monitoring.serviceMonitor }}
# The routers count every request, whichever frontend or client it came from.
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  labels: {{ toJson .Values.monitoring.labels }}
spec:
  selector: { matchLabels: {{ include "tokenloom.labels" (list . "router") }} }
  endpoints:
    - port: probe
      interval: 15s
      metricRelabelings:
        {{- range $key, $model := (include "tokenloom.cluster" . | fromJson).models }}
        - sourceLabels: [model]
          regex: {{ $model.name | regexQuoteMeta | quote }}
          targetLabel: model_key
          replacement: {{ quote $key }}
        {{- end }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  labels: { grafana_dashboard: "1" }
data:
  tokenloom.json: {{ .Files.Get "dashboard.json" | toJson }}
{{- end }}
{{- if .Values.monitoring.alerts }}
{{- if not .Values.monitoring.serviceMonitor }}
{{- fail "monitoring.alerts needs monitoring.serviceMonitor" }}
{{- end }}
{{- /* The operator names a job after its Service. */}}
{{- $ours := printf `job="%s-routers", namespace=%q` $name .Release.Namespace }}
{{- $groups := (.Files.Get "alerts.yaml" | fromYaml).groups }}
{{- range $groups }}
  {{- $rules := list }}
  {{- range .rules }}
    {{- if not (has .alert ($.Values.monitoring.disabledAlerts | default list)) }}
      {{- $_ := set . "expr" (replace `job="tokenloom"` $ours .expr) }}
      {{- $_ := merge .labels
          (dict "job" (printf "%s-routers" $name) "namespace" $.Release.Namespace) }}
      {{- $rules = append $rules . }}
    {{- end }}
  {{- end }}
  {{- $_ := set . "rules" $rules }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels: {{ toJson .Values.monitoring.labels }}
spec:
  groups:
    {{- toYaml $groups | nindent 4 }}
{{- end }}
