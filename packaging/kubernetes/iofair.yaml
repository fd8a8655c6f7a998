# Shares each node's disks among its pods by QoS class. Set `image` first; see the Dockerfile.
# After changing the policy: kubectl -n kube-system rollout restart daemonset iofair
apiVersion: v1
kind: ConfigMap
metadata:
  name: iofair
  namespace: kube-system
data:
  iofair.toml: |
    listen = []
    metrics = "0.0.0.0:9810"

    # Each class has two patterns: for the kubelet's systemd driver, and for its cgroupfs driver.
    # A class's pods share its weight equally.
    # Static pods, such as etcd and the API server, are left out: only other pods' UIDs have dashes, which the
    # systemd driver writes as underscores. A `min` or `latency` here would hold them back too.
    [group.guaranteed]
    cgroup = ["kubepods.slice/kubepods-pod*_*.slice", "kubepods/pod*-*"]
    weight = 800

    [group.burstable]
    cgroup = ["kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod*_*.slice", "kubepods/burstable/pod*-*"]
    weight = 200

    [group.best-effort]
    cgroup = ["kubepods.slice/kubepods-besteffort.slice/kubepods-besteffort-pod*_*.slice", "kubepods/besteffort/pod*-*"]
    weight = 50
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
      automountServiceAccountToken: false
      # To count and hold the node's processes, where the kernel charges their I/O to no cgroup.
      hostPID: true
      containers:
        - name: iofair
          image: registry.example/iofair
          args: [serve, /etc/iofair/iofair.toml]
          # To write the node's cgroup files.
          securityContext: { privileged: true, readOnlyRootFilesystem: true }
          ports: [{ name: metrics, containerPort: 9810 }]
          readinessProbe:
            httpGet: { path: /metrics, port: metrics }
          # Equal, so that iofair's own pod is in the class that is held back last.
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
