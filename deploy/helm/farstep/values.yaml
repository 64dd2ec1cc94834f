# The number of servers. How many copies a job keeps is its trainers' choice.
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
  # A Secret with the keys tls.crt and tls.key, which turns TLS on. `farstep status` in a pod,
  # and the drain, also need ca.crt.
  existingSecret: ""
  # The Secret has ca.crt, so that servers can call each other, as replicas need. `mutual` implies it.
  peers: false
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

# Before a pod stops, `farstep drain --degrade` takes its jobs to the other pods.
drain:
  enabled: true
  # After this long the pod stops all the same, as it does if the others have no room.
  seconds: 600

# With RollingUpdate, an upgrade drains and replaces one pod after the other.
updateStrategy: OnDelete

# Refuses evictions, such as a node's drain. With false, one pod at a time is drained and evicted.
blockEvictions: true

networkPolicy:
  enabled: false
  # Who may reach the servers' port, besides the servers. By default, the pods of this namespace.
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
# Servers prefer separate nodes, so that each has its own link and fails alone. This requires them.
separateNodes: false
# Replaces that rule.
affinity: {}
