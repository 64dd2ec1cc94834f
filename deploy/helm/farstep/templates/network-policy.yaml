{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "farstep.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "farstep.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: grpc
      from:
        # Servers call each other for replicas and moves.
        - podSelector:
            matchLabels:
              {{- include "farstep.selector" . | nindent 14 }}
        {{- toYaml .Values.networkPolicy.trainers | nindent 8 }}
    {{- if .Values.metrics.enabled }}
    - ports:
        - port: metrics
    {{- end }}
{{- end }}
