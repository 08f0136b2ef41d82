# Mounts tierfs on /mnt/tierfs/kv of every node. Set the image and the remote before applying it.
# fleet.yaml makes the nodes read each other's blocks.

# An upgrade starts a second pod on the node. With system-node-critical, the scheduler would evict
# engines to make room for it. With this class the new pod waits, and the old one goes on serving.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: tierfs
value: 1000000000
preemptionPolicy: Never
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: tierfs
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: tierfs
  # The new pod takes the mount from the old one, which is deleted only once the new one is ready.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 10%, maxUnavailable: 0}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: tierfs
    spec:
      priorityClassName: tierfs
      # The daemon follows each caller's thread and signals, which only this PID namespace shows.
      hostPID: true
      # A stop saves the memory tier to disk, and then uploads for --drain-timeout.
      terminationGracePeriodSeconds: 300
      # A service named tierfs would otherwise add TIERFS_ variables, which are options.
      enableServiceLinks: false
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
      initContainers:
        - name: mountpoint
          image: tierfs:0.1.0
          # mkdir fails on the dead mount that a crash leaves, which tierfs clears by itself.
          # The guard makes writes fail while no tierfs is mounted, so that they fill no disk.
          command: [sh, -c, "mkdir -p /mnt/tierfs/kv; tierctl guard /mnt/tierfs/kv || true"]
          securityContext:
            privileged: true
          volumeMounts:
            - {name: mounts, mountPath: /mnt/tierfs, mountPropagation: Bidirectional}
      containers:
        - name: tierfs
          image: tierfs:0.1.0
          # Only node-critical pods get this score from kubelet. Others are the first to be killed.
          command: [choom, --adjust=-997, --, tierfs, --foreground]
          args:
            - s3://my-bucket/kv
            - /mnt/tierfs/kv
            - --class=cache
            - --memory=32G
            - --memory-dir=/memory
            - --disk-dir=/var/lib/tierfs
            # For each further drive that is mounted under the host's /drives, with the volume below:
            # - --extra-disk=/drives/1/tierfs
            - --socket=/mnt/tierfs/kv.sock
            - --metrics=0.0.0.0:9567
            - --take-over
            # A pod that has handed its mount over must not exit: kubelet would start it again, and
            # it would take the mount back.
            - --linger
          envFrom:
            # AWS_ACCESS_KEY_ID and the like. Not needed with a service account's web identity.
            - secretRef: {name: tierfs, optional: true}
            - configMapRef: {name: tierfs-fleet, optional: true}
          ports:
            - {name: metrics, containerPort: 9567}
            - {name: peers, containerPort: 9568}
          readinessProbe:
            httpGet: {path: /ready, port: metrics}
            periodSeconds: 5
          resources:
            # The memory tier is charged to this container, which needs an eighth more and 336 MiB.
            # During an upgrade, the node needs room for this request twice.
            requests: {cpu: "2", memory: 37Gi}
            limits: {memory: 37Gi}
          securityContext:
            privileged: true # for /dev/fuse, passthrough and Bidirectional
          volumeMounts:
            - {name: mounts, mountPath: /mnt/tierfs, mountPropagation: Bidirectional}
            - {name: memory, mountPath: /memory}
            - {name: disk, mountPath: /var/lib/tierfs}
            # - {name: drives, mountPath: /drives, mountPropagation: HostToContainer}
            - {name: cluster, mountPath: /etc/tierfs-cluster, readOnly: true}
      # Both tiers are on the host, so that they outlast the container.
      volumes:
        - name: mounts
          hostPath: {path: /mnt/tierfs, type: DirectoryOrCreate}
        - name: memory
          hostPath: {path: /dev/shm/tierfs, type: DirectoryOrCreate}
        - name: disk
          hostPath: {path: /var/lib/tierfs, type: DirectoryOrCreate}
        # - name: drives
        #   hostPath: {path: /drives, type: Directory}
        - name: cluster
          secret: {secretName: tierfs-cluster, optional: true}
