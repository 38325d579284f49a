{{- $cluster := include "tokenloom.cluster" . | fromJson }}
{{- if not .Values.keys.existingSecret }}
{{- $advice := "set keys.existingSecret, or keys.cluster, keys.client and keys.api; `tokenloom keygen` makes the first two" }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "tokenloom.secret" . }}
data:
  cluster.key: {{ required $advice .Values.keys.cluster | b64enc }}
  {{- if or .Values.keys.client (not $cluster.hasKeys) }}
  client.key: {{ required $advice .Values.keys.client | b64enc }}
  {{- end }}
  {{- if or .Values.keys.api (not $cluster.hasKeys) }}
  api-keys: {{ required $advice .Values.keys.api | toString | b64enc }}
  {{- end }}
  {{- with .Values.keys.hfToken }}
  hf-token: {{ b64enc . }}
  {{- end }}
{{- end }}
{{- if $cluster.isDeclared }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "tokenloom.name" . }}-config
data:
  cluster.toml: {{ include "tokenloom.routerFile" $cluster | b64enc }}
{{- end }}
