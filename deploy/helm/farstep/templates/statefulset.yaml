{{- if and .Values.tls.mutual (not .Values.tls.existingSecret) }}
{{- fail "tls.mutual needs tls.existingSecret, with tls.crt, tls.key and ca.crt" }}
{{- end }}
{{- if and .Values.tls.peers (not .Values.tls.existingSecret) }}
{{- fail "tls.peers needs tls.existingSecret, with tls.crt, tls.key and ca.crt" }}
{{- end }}
{{- $strategy := .Values.updateStrategy | default "OnDelete" }}
{{- if and (eq $strategy "RollingUpdate") (not (include "farstep.drains" .)) }}
{{- fail "RollingUpdate needs drain.enabled, or an upgrade would lose every job" }}
{{- end }}
{{- if and .Values.metrics.enabled (eq (int .Values.metrics.port) (int .Values.port)) }}
{{- fail "metrics.port must differ from port" }}
{{- end }}
{{- if and .Values.spill.enabled (eq (dig "seccompProfile" "type" "" .Values.podSecurityContext) "RuntimeDefault") }}
{{- fail "spill needs io_uring, which RuntimeDefault blocks; set podSecurityContext.seccompProfile to a Localhost profile that allows it, or to Unconfined" }}
{{- end }}
{{- /* The kubelet gives every file of every volume to fsGroup, which must not befall a shared claim. */}}
{{- $security := deepCopy .Values.podSecurityContext }}
{{- $shared := and .Values.checkpoints.enabled .Values.checkpoints.existingClaim }}
{{- if not (hasKey $security "fsGroup") }}
{{- if and $shared .Values.spill.enabled }}
{{- fail "spill needs an fsGroup, to which Kubernetes would give all files of checkpoints.existingClaim; set podSecurityContext.fsGroup to the group that has them already" }}
{{- else if and (not $shared) (hasKey $security "runAsGroup") }}
{{- $security = set $security "fsGroup" $security.runAsGroup }}
{{- end }}
{{- end }}
{{- $resources := merge (dict "cpu" .Values.cpus "memory" .Values.memory) .Values.extraResources }}
{{- $annotations := deepCopy .Values.podAnnotations }}
{{- if .Values.metrics.enabled }}
{{- $annotations = merge $annotations (dict "prometheus.io/scrape" "true" "prometheus.io/port" (toString .Values.metrics.port)) }}
{{- end }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "farstep.metadata" . | nindent 2 }}
spec:
  serviceName: {{ include "farstep.name" . }}
  replicas: {{ .Values.replicas }}
  podManagementPolicy: Parallel
  updateStrategy:
    type: {{ $strategy }}
  {{- if eq $strategy "RollingUpdate" }}
  # The next pod's drain must find this one by the service's name, which resolvers cache.
  minReadySeconds: 60
  {{- end }}
  selector:
    matchLabels:
      {{- include "farstep.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "farstep.selector" . | nindent 8 }}
      annotations:
        {{- toYaml $annotations | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      {{- if include "farstep.drains" . }}
      terminationGracePeriodSeconds: {{ add .Values.drain.seconds 60 }}
      {{- end }}
      securityContext:
        {{- toYaml $security | nindent 8 }}
      containers:
        - name: farstep
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - serve
            - --listen=0.0.0.0:{{ .Values.port }}
            - --memory={{ include "farstep.budget" . }}
            - --threads={{ .Values.cpus }}
            - --log-format={{ .Values.logFormat }}
            - --token-file=/etc/farstep/token/token
            {{- if .Values.readToken.existingSecret }}
            - --read-token-file=/etc/farstep/read-token/token
            {{- end }}
            {{- if .Values.tls.existingSecret }}
            - --tls-cert=/etc/farstep/tls/tls.crt
            - --tls-key=/etc/farstep/tls/tls.key
            {{- end }}
            {{- if .Values.tls.mutual }}
            - --tls-client-ca=/etc/farstep/tls/ca.crt
            {{- end }}
            {{- if .Values.tls.peers }}
            - --tls-peer-ca=/etc/farstep/tls/ca.crt
            {{- end }}
            {{- if .Values.checkpoints.enabled }}
            - {{ print "--data-dir=" .Values.checkpoints.path | quote }}
            {{- end }}
            {{- if .Values.spill.enabled }}
            - --spill-dir=/spill
            {{- end }}
            {{- if .Values.metrics.enabled }}
            - --metrics-listen={{ .Values.metrics.host | default "0.0.0.0" }}:{{ .Values.metrics.port }}
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            # For `farstep status` and `farstep drain` in the pod.
            - name: FARSTEP_SERVERS
              value: {{ include "farstep.host" . }}:{{ .Values.port }}
            - name: FARSTEP_TOKEN_FILE
              value: /etc/farstep/token/token
            {{- if .Values.tls.existingSecret }}
            - name: FARSTEP_TLS_CA
              value: /etc/farstep/tls/ca.crt
            {{- end }}
            {{- if .Values.tls.mutual }}
            - name: FARSTEP_TLS_CERT
              value: /etc/farstep/tls/tls.crt
            - name: FARSTEP_TLS_KEY
              value: /etc/farstep/tls/tls.key
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - name: grpc
              containerPort: {{ .Values.port }}
            {{- if .Values.metrics.enabled }}
            - name: metrics
              containerPort: {{ .Values.metrics.port }}
            {{- end }}
          {{- if include "farstep.drains" . }}
          # When all pods stop at once, --to has none that takes jobs, and the drain gives up.
          lifecycle:
            preStop:
              exec:
                command:
                  - farstep
                  - drain
                  - {{ include "farstep.host" . }}@127.0.0.1:{{ .Values.port }}
                  - --to={{ include "farstep.host" . }}:{{ .Values.port }}
                  - --degrade
                  - --wait={{ .Values.drain.seconds }}
          {{- end }}
          startupProbe:
            {{- include "farstep.probe" . | nindent 12 }}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            {{- include "farstep.probe" . | nindent 12 }}
            periodSeconds: 10
            timeoutSeconds: 10
          # Waits for five minutes, since a restart costs every job without replicas.
          livenessProbe:
            {{- include "farstep.probe" . | nindent 12 }}
            periodSeconds: 30
            timeoutSeconds: 20
            failureThreshold: 10
          # Equal, so that the pod is among the last to be evicted or killed for memory.
          resources:
            requests:
              {{- toYaml $resources | nindent 14 }}
            limits:
              {{- toYaml $resources | nindent 14 }}
          securityContext:
            {{- toYaml .Values.securityContext | nindent 12 }}
          volumeMounts:
            - name: token
              mountPath: /etc/farstep/token
              readOnly: true
            {{- if .Values.readToken.existingSecret }}
            - name: read-token
              mountPath: /etc/farstep/read-token
              readOnly: true
            {{- end }}
            {{- if .Values.tls.existingSecret }}
            - name: tls
              mountPath: /etc/farstep/tls
              readOnly: true
            {{- end }}
            {{- if .Values.checkpoints.enabled }}
            - name: checkpoints
              mountPath: {{ .Values.checkpoints.path | quote }}
            {{- end }}
            {{- if .Values.spill.enabled }}
            - name: spill
              mountPath: /spill
            {{- end }}
      volumes:
        - name: token
          secret:
            secretName: {{ include "farstep.tokenSecret" . | quote }}
        {{- with .Values.readToken.existingSecret }}
        {{- if eq . (include "farstep.tokenSecret" $) }}
        {{- fail "readToken.existingSecret must not be the Secret of the full token" }}
        {{- end }}
        - name: read-token
          secret:
            secretName: {{ quote . }}
        {{- end }}
        {{- with .Values.tls.existingSecret }}
        - name: tls
          secret:
            secretName: {{ quote . }}
        {{- end }}
        {{- if .Values.checkpoints.enabled }}
        - name: checkpoints
          persistentVolumeClaim:
            claimName: {{ include "farstep.claim" . | quote }}
        {{- end }}
        {{- if .Values.spill.enabled }}
        - name: spill
          ephemeral:
            volumeClaimTemplate:
              spec:
                accessModes: [ReadWriteOnce]
                {{- with .Values.spill.storageClass }}
                storageClassName: {{ quote . }}
                {{- end }}
                resources:
                  requests:
                    storage: {{ .Values.spill.size }}
        {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- with .Values.nodeSelector }}
      nodeSelector:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.tolerations }}
      tolerations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      affinity:
        {{- if .Values.affinity }}
        {{- toYaml .Values.affinity | nindent 8 }}
        {{- else if .Values.separateNodes }}
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  {{- include "farstep.selector" . | nindent 18 }}
        {{- else }}
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    {{- include "farstep.selector" . | nindent 20 }}
        {{- end }}
