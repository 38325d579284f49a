{{- $name := printf "%s-router" (include "tokenloom.name" .) }}
{{- $labels := include "tokenloom.labels" (list . "router") }}
{{- $ports := .Values.ports }}
{{- $cluster := include "tokenloom.cluster" . | fromJson }}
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
        {{- if $cluster.isDeclared }}
        checksum/config: {{ include "tokenloom.routerFile" $cluster | sha256sum | quote }}
        {{- end }}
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
            {{- if $cluster.isDeclared }}
            - --config=/config/cluster.toml
            {{- else }}
            {{- range $cluster.models }}
            - {{ printf "--expect=%s" .name | quote }}
            {{- end }}
            {{- end }}
            {{- range include "tokenloom.sharedArgs" (list . $cluster "router") | fromJsonArray }}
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
            {{- if $cluster.isDeclared }}
            - { name: config, mountPath: /config, readOnly: true }
            {{- end }}
      volumes:
        {{- include "tokenloom.volumes" (list . "cluster.key") | nindent 8 }}
        {{- if $cluster.isDeclared }}
        - name: config
          secret:
            secretName: {{ include "tokenloom.name" . }}-config
            defaultMode: 288 # 0440
            items: [{ key: cluster.toml, path: cluster.toml }]
        {{- end }}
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
