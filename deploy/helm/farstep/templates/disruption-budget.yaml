{{- if or .Values.blockEvictions (include "farstep.drains" .) }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "farstep.metadata" . | nindent 2 }}
spec:
  maxUnavailable: {{ .Values.blockEvictions | ternary 0 1 }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "farstep.selector" . | nindent 6 }}
{{- end }}
