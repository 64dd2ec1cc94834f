{{- if not .Values.token.existingSecret }}
{{- $present := lookup "v1" "Secret" .Release.Namespace (include "farstep.name" .) }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "farstep.metadata" . | nindent 2 }}
type: Opaque
data:
  token: {{ dig "data" "token" (randAlphaNum 48 | b64enc) $present | quote }}
{{- end }}
