{{- if .Values.blockEvictions }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "farstep.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 0
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "farstep.selector" . | nindent 6 }}
{{- end }}
