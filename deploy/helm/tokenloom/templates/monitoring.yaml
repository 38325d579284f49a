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
        {{- range $key, $model := .Values.models }}
        {{- if $model }}
        - sourceLabels: [model]
          regex: {{ $model.name | default $key | regexQuoteMeta | quote }}
          targetLabel: model_key
          replacement: {{ quote $key }}
        {{- end }}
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
