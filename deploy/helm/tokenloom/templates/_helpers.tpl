{{- define "tokenloom.name" -}}
{{- $name := ternary .Release.Name (printf "%s-tokenloom" .Release.Name) (contains "tokenloom" .Release.Name) -}}
{{- $name | trunc 40 | trimSuffix "-" -}}
{{- end }}

{{- define "tokenloom.secret" -}}
{{- .Values.keys.existingSecret | default (printf "%s-keys" (include "tokenloom.name" .)) -}}
{{- end }}

{{- define "tokenloom.image" -}}
{{- required "set image.repository to where you pushed the images" .Values.image.repository -}}
:{{ .Values.image.tag | default .Chart.AppVersion -}}
{{- end }}

{{/* Takes the root, a component and, for workers, the model's key. Gives one line of JSON. */}}
{{- define "tokenloom.labels" -}}
{{- $labels := dict "app.kubernetes.io/name" "tokenloom" "app.kubernetes.io/instance" (first .).Release.Name -}}
{{- $_ := set $labels "app.kubernetes.io/component" (index . 1) -}}
{{- if gt (len .) 2 }}{{ $_ := set $labels "tokenloom/model" (last .) }}{{ end -}}
{{- toJson $labels -}}
{{- end }}

{{/* Takes the root and the pod's labels. */}}
{{- define "tokenloom.pod" -}}
{{- $root := first . -}}
automountServiceAccountToken: false
# A Service named tokenloom would set TOKENLOOM_PORT, which is one of our flags.
enableServiceLinks: false
imagePullSecrets: {{ toJson $root.Values.image.pullSecrets }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: { type: RuntimeDefault }
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector: { matchLabels: {{ last . }} }
{{- end }}

{{/* Keys are read at the start, so new ones need new pods. */}}
{{- define "tokenloom.annotations" -}}
checksum/keys: {{ toJson .Values.keys | sha256sum | quote }}
{{- end }}

{{- define "tokenloom.container" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }
{{- end }}

{{/* Takes the key's file. */}}
{{- define "tokenloom.env" -}}
- { name: TOKENLOOM_KEY, value: /keys/{{ . }} }
- { name: TOKENLOOM_LOG_FORMAT, value: json }
- { name: POD_IP, valueFrom: { fieldRef: { fieldPath: status.podIP } } }
{{- end }}

{{- define "tokenloom.mounts" -}}
- { name: keys, mountPath: /keys, readOnly: true }
- { name: tmp, mountPath: /tmp }
{{- end }}

{{/* Takes the root and the one key that the pod gets. */}}
{{- define "tokenloom.volumes" -}}
- name: keys
  secret:
    secretName: {{ include "tokenloom.secret" (first .) }}
    defaultMode: 288 # 0440
    items: [{ key: {{ last . }}, path: {{ last . }} }]
- { name: tmp, emptyDir: {} }
{{- end }}

{{/* Takes the port's name, and the seconds that starting may take. */}}
{{- define "tokenloom.probes" -}}
startupProbe:
  httpGet: { path: /health, port: {{ first . }} }
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: {{ max 1 (div (last .) 2) }}
livenessProbe:
  httpGet: { path: /health, port: {{ first . }} }
  timeoutSeconds: 5
readinessProbe:
  httpGet: { path: /ready, port: {{ first . }} }
  periodSeconds: 5
  timeoutSeconds: 5
{{- end }}

{{/* Takes a name and the pods' labels. */}}
{{- define "tokenloom.budget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ first . }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector: { matchLabels: {{ last . }} }
{{- end }}
