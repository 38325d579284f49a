{{- if .Values.networkPolicy.enabled }}
{{- $name := include "tokenloom.name" . }}
{{- $peers := .Values.networkPolicy }}
{{- $frontends := include "tokenloom.labels" (list . "frontend") }}
{{- $workers := include "tokenloom.labels" (list . "worker") }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-router
spec:
  podSelector: { matchLabels: {{ include "tokenloom.labels" (list . "router") }} }
  policyTypes: [Ingress]
  ingress:
    # Any port: after the handshake a worker is sent to two that the system picks.
    - from: [{ podSelector: { matchLabels: {{ $workers }} } }]
    - from:
        - podSelector: { matchLabels: {{ $frontends }} }
        {{- range $peers.clients }}
        - {{ toJson . }}
        {{- end }}
      ports: [{ port: clients }]
    {{- with $peers.metrics }}
    - from: {{ toJson . }}
      ports: [{ port: probe }]
    {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-frontend
spec:
  podSelector: { matchLabels: {{ $frontends }} }
  policyTypes: [Ingress]
  ingress:
    - ports: [{ port: http }]
      {{- if $peers.http }}
      from: {{ toJson $peers.http }}
      {{- end }}
---
# Workers fetch KV state from each other, on a port that the system picks. The kubelet's probes
# are not subject to a policy.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-worker
spec:
  podSelector: { matchLabels: {{ $workers }} }
  policyTypes: [Ingress]
  ingress:
    - from: [{ podSelector: { matchLabels: {{ $workers }} } }]
{{- end }}
