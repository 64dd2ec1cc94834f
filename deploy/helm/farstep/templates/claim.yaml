{{- if and .Values.checkpoints.enabled (not .Values.checkpoints.existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "farstep.metadata" . | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  # A checkpoint is one folder, to which every server and rank 0 write.
  accessModes: [ReadWriteMany]
  {{- with .Values.checkpoints.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ .Values.checkpoints.size }}
{{- end }}
