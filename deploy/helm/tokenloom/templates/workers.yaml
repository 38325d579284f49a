{{- $release := include "tokenloom.name" . }}
{{- $models := (include "tokenloom.cluster" . | fromJson).models }}
{{- range $key, $model := include "tokenloom.deployments" $models | fromJson }}
{{- $name := printf "%s-worker-%s" $release $key }}
{{- $labels := include "tokenloom.labels" (list $ "worker" $key) }}
{{- $scaling := $model.autoscaling }}
{{- $resources := $model.resources }}
{{- $gpus := float64 $model.gpus }}
{{- if not (regexMatch "^([0-9]+|0[.]0{0,2}[1-9][0-9]*)$" (toString ($model.gpus | default 0))) }}
{{- fail (printf "models.%s: gpus must be whole, or a share of one from 0.001, not %v" $key $model.gpus) }}
{{- end }}
{{- if $gpus }}
{{- $resource := $model.gpuResource | default "nvidia.com/gpu" }}
{{- $resources = mergeOverwrite $resources (dict "limits" (dict $resource (ceil $gpus))) }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{ $labels }}
spec:
  {{- if not (or $scaling.enabled $model.isOnDemand) }}
  replicas: {{ $model.replicas }}
  {{- end }}
  strategy:
    # Where another worker can take over, an update needs no spare GPU.
    {{- $fewest := ternary $scaling.minReplicas $model.replicas $scaling.enabled }}
    {{- if and $scaling.enabled $model.isOnDemand }}{{ $fewest = 1 }}{{ end }}
    {{- $hasOthers := gt (int $fewest) 1 }}
    rollingUpdate: { maxSurge: {{ ternary 0 1 $hasOthers }}, maxUnavailable: {{ ternary 1 0 $hasOthers }} }
  progressDeadlineSeconds: {{ add $model.loadSeconds 600 }}
  selector: { matchLabels: {{ $labels }} }
  template:
    metadata:
      labels: {{ $labels }}
      annotations:
        {{- include "tokenloom.annotations" $ | nindent 8 }}
        checksum/template: {{ sha256sum $model.chatTemplate | quote }}
    spec:
      {{- include "tokenloom.pod" (list $ $labels) | nindent 6 }}
      # On SIGTERM a worker hands its requests over, and finishes those that no other can take.
      terminationGracePeriodSeconds: {{ add $model.drainSeconds 30 }}
      nodeSelector: {{ toJson $model.nodeSelector }}
      tolerations: {{ toJson $model.tolerations }}
      containers:
        - name: worker
          image: {{ include "tokenloom.image" $ }}{{ if $gpus }}-cuda{{ end }}
          args:
            - worker
            - {{ $model.source | quote }}
            - {{ printf "--name=%s" $model.name | quote }}
            - --connect=dns://{{ $release }}-routers:{{ $.Values.ports.workers }}
            - --probe=$(POD_IP):{{ $.Values.ports.probe }}
            {{- if $model.chatTemplate }}
            - --chat-template=/template/chat.jinja
            {{- end }}
            {{- range concat $model.args ($model.flags | default list) }}
            - {{ quote . }}
            {{- end }}
          env:
            {{- include "tokenloom.env" "cluster.key" | nindent 12 }}
            - { name: HF_HOME, value: /models/huggingface }
            - { name: TOKENLOOM_CACHE_DIR, value: /models/tokenloom }
            {{- if ne $gpus (ceil $gpus) }}
            # A time slice comes with all of the card's memory.
            - { name: TOKENLOOM_GPU_SHARE, value: {{ quote $gpus }} }
            {{- end }}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: { name: {{ include "tokenloom.secret" $ }}, key: hf-token, optional: true }
          ports: [{ name: probe, containerPort: {{ $.Values.ports.probe }} }]
          {{- include "tokenloom.probes" (list "probe" $model.loadSeconds) | nindent 10 }}
          resources: {{ toJson $resources }}
          {{- include "tokenloom.container" $ | nindent 10 }}
          volumeMounts:
            {{- include "tokenloom.mounts" $ | nindent 12 }}
            - { name: models, mountPath: /models }
            {{- if $model.chatTemplate }}
            - { name: template, mountPath: /template, readOnly: true }
            {{- end }}
      volumes:
        {{- include "tokenloom.volumes" (list $ "cluster.key") | nindent 8 }}
        - name: models
          persistentVolumeClaim:
            claimName: {{ $.Values.modelCache.existingClaim | default (printf "%s-models" $release) }}
        {{- if $model.chatTemplate }}
        - { name: template, configMap: { name: {{ $name }} } }
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
data:
  chat.jinja: {{ toJson $model.chatTemplate }}
        {{- end }}
---
{{ include "tokenloom.budget" (list $name $labels) }}
{{- if or $scaling.enabled $model.isOnDemand }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ $name }}
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: {{ $name }} }
  minReplicas: {{ ternary 0 $scaling.minReplicas $model.isOnDemand }}
  maxReplicas: {{ ternary $scaling.maxReplicas $model.replicas $scaling.enabled }}
  {{- /* model_key is of the ServiceMonitor's making, since a name need not be a valid label. */}}
  {{- $series := dict "service" (printf "%s-routers" $release) "model_key" $model.modelKey | toJson }}
  metrics:
    {{- if $scaling.enabled }}
    - type: External
      external:
        metric: { name: tokenloom_queued_requests, selector: { matchLabels: {{ $series }} } }
        target: { type: AverageValue, averageValue: {{ quote $scaling.queuedPerWorker }} }
    {{- end }}
    {{- if $model.isOnDemand }}
    - type: External
      external:
        metric: { name: tokenloom_model_open_calls, selector: { matchLabels: {{ $series }} } }
        {{- if $scaling.enabled }}
        # Any number of calls asks for one worker, and the queue asks for the others.
        target: { type: AverageValue, averageValue: 1M }
        {{- else }}
        # One call asks for all of the workers.
        target: { type: AverageValue, averageValue: 1m }
        {{- end }}
    {{- end }}
  behavior:
    scaleDown:
      stabilizationWindowSeconds: {{ ternary $model.idleSeconds 600 $model.isOnDemand }}
      {{- if $scaling.enabled }}
      # An empty queue does not say how many workers are spare, so they leave one by one.
      policies: [{ type: Pods, value: 1, periodSeconds: 600 }]
      {{- end }}
{{- end }}
{{- end }}
