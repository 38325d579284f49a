{{- $release := include "tokenloom.name" . }}
{{- $name := printf "%s-frontend" $release }}
{{- $labels := include "tokenloom.labels" (list . "frontend") }}
{{- $frontend := .Values.frontend }}
{{- $cluster := include "tokenloom.cluster" . | fromJson }}
{{- /* Only the cluster's own key may speak for tenants. */}}
{{- $key := ternary "cluster.key" "client.key" $cluster.hasKeys }}
{{- $drainSeconds := dig "drain_seconds" $frontend.drainSeconds $cluster.settings }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{ $labels }}
spec:
  replicas: {{ $frontend.replicas }}
  selector: { matchLabels: {{ $labels }} }
  template:
    metadata:
      labels: {{ $labels }}
      annotations:
        {{- include "tokenloom.annotations" $ | nindent 8 }}
    spec:
      {{- include "tokenloom.pod" (list $ $labels) | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $drainSeconds 10 }}
      containers:
        - name: frontend
          image: {{ include "tokenloom.image" . }}
          args:
            - frontend
            - --router=tcp://{{ $release }}-router:{{ .Values.ports.clients }}
            - --host=0.0.0.0
            - --port={{ .Values.ports.http }}
            - --drain-seconds={{ $drainSeconds }}
            {{- if $cluster.hasKeys }}
            - --tenant-keys
            {{- end }}
            {{- range include "tokenloom.sharedArgs" (list . $cluster "frontend") | fromJsonArray }}
            - {{ quote . }}
            {{- end }}
          env:
            {{- include "tokenloom.env" $key | nindent 12 }}
            - name: TOKENLOOM_API_KEY
              valueFrom:
                secretKeyRef:
                  name: {{ include "tokenloom.secret" . }}
                  key: api-keys
                  {{- if $cluster.hasKeys }}
                  optional: true
                  {{- end }}
            {{- range $frontend.env }}
            - {{ toJson . }}
            {{- end }}
          ports: [{ name: http, containerPort: {{ .Values.ports.http }} }]
          {{- include "tokenloom.probes" (list "http" 60) | nindent 10 }}
          # Until it is out of the Service, since SIGTERM closes its port.
          lifecycle: { preStop: { sleep: { seconds: 5 } } }
          resources: {{ toJson $frontend.resources }}
          {{- include "tokenloom.container" . | nindent 10 }}
          volumeMounts:
            {{- include "tokenloom.mounts" . | nindent 12 }}
      volumes:
        {{- include "tokenloom.volumes" (list . $key) | nindent 8 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $release }}
  labels: {{ $labels }}
spec:
  type: {{ $frontend.serviceType }}
  selector: {{ $labels }}
  ports: [{ name: http, port: {{ .Values.ports.http }}, targetPort: http }]
---
{{ include "tokenloom.budget" (list $name $labels) }}
