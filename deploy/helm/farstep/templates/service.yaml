apiVersion: v1
kind: Service
metadata:
  {{- include "farstep.metadata" . | nindent 2 }}
spec:
  # The name resolves to every server, since a trainer talks to each of them.
  clusterIP: None
  # A job that starts while a server is not ready must wait for it, and not leave it out.
  publishNotReadyAddresses: true
  selector:
    {{- include "farstep.selector" . | nindent 4 }}
  ports:
    - name: grpc
      port: {{ .Values.port }}
      targetPort: grpc
    {{- if .Values.metrics.enabled }}
    - name: metrics
      port: {{ .Values.metrics.port }}
      targetPort: metrics
    {{- end }}
