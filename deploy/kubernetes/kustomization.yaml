apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [deployment.yaml, service.yaml, autoscaler.yaml, disruption-budget.yaml]
images:
  # Your own build of ../Dockerfile.
  - { name: oarlock, newName: oarlock, newTag: 0.1.0 }
