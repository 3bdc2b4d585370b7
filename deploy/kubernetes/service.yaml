apiVersion: v1
kind: Service
metadata:
  name: oarlock
spec:
  selector: { app.kubernetes.io/name: oarlock }
  ports:
    - { name: http, port: 8000, targetPort: http, appProtocol: http }
    - { name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c }
    # Every port speaks brpc. This one keeps a mesh from taking it for HTTP.
    - { name: tcp-brpc, port: 8010, targetPort: http }
---
# One address for each ready replica, for clients that spread their own calls.
apiVersion: v1
kind: Service
metadata:
  name: oarlock-replicas
spec:
  clusterIP: None
  selector: { app.kubernetes.io/name: oarlock }
  ports:
    - { name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c }
