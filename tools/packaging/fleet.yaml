# Makes the pods of daemonset.yaml read each other's blocks. In their namespace:
#
#   kubectl create secret generic tierfs-cluster --from-literal=password="$(openssl rand -hex 32)"
#   kubectl apply -f fleet.yaml
#   kubectl rollout restart daemonset tierfs

apiVersion: v1
kind: ConfigMap
metadata:
  name: tierfs-fleet
data:
  TIERFS_CLUSTER: valkey://tierfs-valkey:6379
  TIERFS_CLUSTER_PASSWORD_FILE: /etc/tierfs-cluster/password
  # The others are told the pod's own address, by which it reaches Valkey.
  TIERFS_PEER_LISTEN: 0.0.0.0:9568
---
# Valkey holds only hints, so it needs no volume and no replica. Members fill a new one by themselves.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tierfs-valkey
spec:
  replicas: 1
  # Two at once would split the fleet.
  strategy: {type: Recreate}
  selector:
    matchLabels:
      app.kubernetes.io/name: tierfs-valkey
  template:
    metadata:
      labels:
        app.kubernetes.io/name: tierfs-valkey
    spec:
      automountServiceAccountToken: false
      containers:
        - name: valkey
          image: valkey/valkey:9
          # The password goes through stdin, since hostPID shows every command line on the node.
          command:
            - sh
            - -c
            - |
              exec valkey-server - <<END
              requirepass $PASSWORD
              save ""
              maxmemory 3gb
              maxmemory-policy volatile-lru
              END
          env:
            - name: PASSWORD
              valueFrom:
                secretKeyRef: {name: tierfs-cluster, key: password}
          ports:
            - {name: valkey, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: valkey}
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits: {memory: 4Gi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 999
            allowPrivilegeEscalation: false
---
apiVersion: v1
kind: Service
metadata:
  name: tierfs-valkey
spec:
  selector:
    app.kubernetes.io/name: tierfs-valkey
  ports:
    - {port: 6379, targetPort: valkey}
---
# Whoever can read Valkey can read every member's files.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: tierfs-valkey
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: tierfs-valkey
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: tierfs
      ports:
        - port: valkey
