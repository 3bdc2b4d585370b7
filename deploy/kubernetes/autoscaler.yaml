apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: oarlock
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: oarlock }
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: { type: Utilization, averageUtilization: 70 }
  behavior:
    scaleDown:
      policies:
        - { type: Pods, value: 1, periodSeconds: 60 }
