apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: oarlock
spec:
  maxUnavailable: 1
  # A replica whose model does not load must not hold up a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: { app.kubernetes.io/name: oarlock }
