{{- $name := printf "%s-router" (include "tokenloom.name" .) }}
{{- $labels := include "tokenloom.labels" (list . "router") }}
{{- $ports := .Values.ports }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{ $labels }}
spec:
  replicas: {{ .Values.router.replicas }}
  selector: { matchLabels: {{ $labels }} }
  template:
    metadata:
      labels: {{ $labels }}
      annotations:
        {{- include "tokenloom.annotations" $ | nindent 8 }}
    spec:
      {{- include "tokenloom.pod" (list $ $labels) | nindent 6 }}
      containers:
        - name: router # and its detokenizer, which is its child
          image: {{ include "tokenloom.image" . }}
          args:
            - router
            - --listen=tcp://$(POD_IP):{{ $ports.clients }}
            - --handshake=tcp://$(POD_IP):{{ $ports.workers }}
            - --probe=$(POD_IP):{{ $ports.probe }}
            {{- range $key, $model := .Values.models }}
            {{- if $model }}
            - {{ printf "--expect=%s" ($model.name | default $key) | quote }}
            {{- end }}
            {{- end }}
            {{- range .Values.router.flags }}
            - {{ quote . }}
            {{- end }}
          env:
            {{- include "tokenloom.env" "cluster.key" | nindent 12 }}
            # For `kubectl exec ... tokenloom status`.
            - { name: TOKENLOOM_ROUTER, value: "tcp://$(POD_IP):{{ $ports.clients }}" }
          ports:
            - { name: clients, containerPort: {{ $ports.clients }} }
            - { name: workers, containerPort: {{ $ports.workers }} }
            - { name: probe, containerPort: {{ $ports.probe }} }
          {{- include "tokenloom.probes" (list "probe" 60) | nindent 10 }}
          # Until it is out of the Service, so that its clients resume on another.
          lifecycle: { preStop: { sleep: { seconds: 5 } } }
          resources: {{ toJson .Values.router.resources }}
          {{- include "tokenloom.container" . | nindent 10 }}
          volumeMounts:
            {{- include "tokenloom.mounts" . | nindent 12 }}
      volumes:
        {{- include "tokenloom.volumes" (list . "cluster.key") | nindent 8 }}
---
# A client needs any one router that can serve.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
spec:
  selector: {{ $labels }}
  ports: [{ name: clients, port: {{ $ports.clients }}, targetPort: clients }]
---
# A worker joins every router, and a router is not ready until one has.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}s
  labels: {{ $labels }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{ $labels }}
  ports:
    - { name: workers, port: {{ $ports.workers }}, targetPort: workers }
    - { name: probe, port: {{ $ports.probe }}, targetPort: probe }
---
{{ include "tokenloom.budget" (list $name $labels) }}
