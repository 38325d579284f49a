{{- if not .Values.keys.existingSecret }}
{{- $advice := "set keys.existingSecret, or keys.cluster, keys.client and keys.api; `tokenloom keygen` makes the first two" }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "tokenloom.secret" . }}
data:
  cluster.key: {{ required $advice .Values.keys.cluster | b64enc }}
  client.key: {{ required $advice .Values.keys.client | b64enc }}
  api-keys: {{ required $advice .Values.keys.api | toString | b64enc }}
  {{- with .Values.keys.hfToken }}
  hf-token: {{ b64enc . }}
  {{- end }}
{{- end }}
