# Shares each node's disks among its pods by QoS class. Set `image` first; see the Dockerfile.
# After changing the policy: kubectl -n kube-system rollout restart daemonset iofair
apiVersion: v1
kind: ServiceAccount
metadata:
  name: iofair
  namespace: kube-system
---
# For the names, priorities and annotations of the node's own pods. RBAC cannot narrow that to one node.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: iofair
rules:
  - { apiGroups: [""], resources: [pods], verbs: [watch] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: iofair
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: iofair }
subjects:
  - { kind: ServiceAccount, name: iofair, namespace: kube-system }
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: iofair
  namespace: kube-system
data:
  iofair.toml: |
    # It changes nothing until this says "enforce".
    mode = "watch"
    listen = []
    container-sockets = []
    metrics = "0.0.0.0:9810"

    # Each class has two patterns: for the kubelet's systemd driver, and for its cgroupfs driver.
    # A class's pods share its weight. Annotations such as iofair/max set a pod's cap, or its standing in the class.
    # Static pods such as etcd, system-critical pods and the node's own services are never slowed.
    [group.guaranteed]
    cgroup = ["kubepods.slice/kubepods-pod*_*.slice", "kubepods/pod*-*"]
    weight = 800
    self-service = true

    [group.burstable]
    cgroup = ["kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod*_*.slice", "kubepods/burstable/pod*-*"]
    weight = 200
    self-service = true

    [group.best-effort]
    cgroup = ["kubepods.slice/kubepods-besteffort.slice/kubepods-besteffort-pod*_*.slice", "kubepods/besteffort/pod*-*"]
    weight = 50
    self-service = true
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: iofair
  namespace: kube-system
spec:
  selector:
    matchLabels: { app.kubernetes.io/name: iofair }
  template:
    metadata:
      labels: { app.kubernetes.io/name: iofair }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9810" }
    spec:
      nodeSelector: { kubernetes.io/os: linux }
      tolerations: [{ operator: Exists }]
      priorityClassName: system-node-critical
      serviceAccountName: iofair
      # To count and hold the node's processes, where the kernel charges their I/O to no cgroup.
      hostPID: true
      containers:
        - name: iofair
          image: registry.example/iofair:0.2.0
          args: [serve, /etc/iofair/iofair.toml]
          env:
            - { name: NODE_NAME, valueFrom: { fieldRef: { fieldPath: spec.nodeName } } }
          # To write the node's cgroup files.
          securityContext: { privileged: true, readOnlyRootFilesystem: true }
          ports: [{ name: metrics, containerPort: 9810 }]
          readinessProbe:
            httpGet: { path: /metrics, port: metrics }
          resources:
            requests: { cpu: 250m, memory: 128Mi }
            limits: { cpu: 250m, memory: 128Mi }
          volumeMounts:
            - { name: policy, mountPath: /etc/iofair, readOnly: true }
            - { name: cgroups, mountPath: /sys/fs/cgroup }
            - { name: runtime, mountPath: /run }
            - { name: undo, mountPath: /run/iofair-undo }
      volumes:
        - { name: policy, configMap: { name: iofair } }
        - { name: cgroups, hostPath: { path: /sys/fs/cgroup, type: Directory } }
        - { name: runtime, emptyDir: {} }
        # On the node, so that the next pod can put back the settings of one that was killed.
        - { name: undo, hostPath: { path: /run/iofair-undo, type: DirectoryOrCreate } }
