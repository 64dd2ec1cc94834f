replicas: 2

image:
  # Build deploy/Dockerfile, and push it to a registry of yours.
  repository: farstep
  # By default, the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Each pod's request and limit, in whole Gi or Ti. Jobs get all but 3Gi and 1% of it.
memory: 64Gi
# Each pod's request and limit, and its number of update threads.
cpus: 8
# Further limits, such as an RDMA device. RDMA also needs LimitMEMLOCK=infinity in the unit of the
# nodes' container runtime: IPC_LOCK has no effect for a user other than root.
extraResources: {}

port: 7070

token:
  # A Secret with the key `token`. Without one the chart makes a token, and keeps it on upgrades.
  existingSecret: ""

readToken:
  # Another Secret with the key `token`, which is good only for published weights and status.
  existingSecret: ""

tls:
  # A Secret with the keys tls.crt and tls.key, which turns TLS on. `farstep status` in a pod
  # also needs ca.crt.
  existingSecret: ""
  # Admits only clients that the Secret's ca.crt has signed.
  mutual: false

# One volume for all servers. Trainers mount it too, at the same path.
checkpoints:
  enabled: false
  path: /checkpoints
  # Without one the chart makes a ReadWriteMany claim, which outlasts the release.
  existingClaim: ""
  size: 1Ti
  storageClass: ""

# A volume of each server's own, for state that does not fit in memory. It needs io_uring, which the
# RuntimeDefault profile below blocks: give podSecurityContext.seccompProfile one that allows it.
spill:
  enabled: false
  size: 1Ti
  # One of local NVMe disks.
  storageClass: ""

metrics:
  enabled: true
  # Where pods have IPv6 addresses, use "[::]", which serves IPv4 too.
  host: 0.0.0.0
  port: 9070

logFormat: json
# Further flags and variables for `farstep serve`.
extraArgs: []
extraEnv: []

# Refuses evictions, such as a node's drain, since a server's jobs end with it.
blockEvictions: true

networkPolicy:
  enabled: false
  # The peers that may reach the servers' port. By default, the pods of this namespace.
  trainers:
    - podSelector: {}

# To write checkpoints, the servers need the trainers' user, or a group in common with them.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 7070
  runAsGroup: 7070
  # fsGroup is runAsGroup by default. With checkpoints.existingClaim there is none, since Kubernetes
  # would give all of the claim's files to it: list their group in supplementalGroups.
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault

securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]

podAnnotations: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
# By default, servers prefer separate nodes, so that each has a link of its own.
affinity: {}
