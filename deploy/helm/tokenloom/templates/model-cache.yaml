{{- if not .Values.modelCache.existingClaim }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "tokenloom.name" . }}-models
  annotations: { helm.sh/resource-policy: keep }
spec:
  accessModes: [{{ .Values.modelCache.accessMode }}]
  {{- with .Values.modelCache.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources: { requests: { storage: {{ .Values.modelCache.size }} } }
{{- end }}
