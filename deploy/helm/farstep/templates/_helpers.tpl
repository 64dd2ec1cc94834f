{{/* Kubernetes adds a hash of 11 characters to a StatefulSet's name, in a label of at most 63. */}}
{{- define "farstep.name" -}}
{{- contains "farstep" .Release.Name | ternary .Release.Name (print .Release.Name "-farstep") | trunc 52 | trimSuffix "-" -}}
{{- end }}

{{/* It resolves to every pod, and the servers' certificate names it. */}}
{{- define "farstep.host" -}}
{{ include "farstep.name" . }}.{{ .Release.Namespace }}.svc
{{- end }}

{{/* Not empty if pods are drained. `helm upgrade --reuse-values` may lack the key. */}}
{{- define "farstep.drains" -}}
{{- if (.Values.drain).enabled }}yes{{ end -}}
{{- end }}

{{- define "farstep.selector" -}}
app.kubernetes.io/name: farstep
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "farstep.metadata" -}}
name: {{ include "farstep.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "farstep.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "farstep.tokenSecret" -}}
{{- .Values.token.existingSecret | default (include "farstep.name" .) -}}
{{- end }}

{{- define "farstep.claim" -}}
{{- .Values.checkpoints.existingClaim | default (include "farstep.name" .) -}}
{{- end }}

{{/* What the limit leaves beside page tables, 1 GiB of frames and 2 GiB of gRPC's buffers. */}}
{{- define "farstep.budget" -}}
{{- $memory := .Values.memory -}}
{{- $limit := mul (regexFind "[0-9]+" $memory | atoi) (hasSuffix "Ti" $memory | ternary 1048576 1024) -}}
{{- if lt $limit 4096 -}}
{{- fail (printf "memory is %s, but a server needs at least 4Gi, of which 3Gi are for traffic" $memory) -}}
{{- end -}}
{{- sub $limit (add 3072 (div $limit 100)) }}MiB
{{- end }}

{{/* The kubelet's gRPC probe has no client certificate and, on most clusters, no TLS. */}}
{{- define "farstep.probe" -}}
{{ .Values.tls.existingSecret | empty | ternary "grpc" "tcpSocket" }}:
  port: {{ .Values.port }}
{{- end }}
