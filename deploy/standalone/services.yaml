# Balances connections: all that a client sends on one goes to one replica.
apiVersion: v1
kind: Service
metadata:
  name: stepserve
spec:
  ports:
    - { name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c }
---
# Resolves to every ready replica, for clients that do their own balancing.
apiVersion: v1
kind: Service
metadata:
  name: stepserve-replicas
spec:
  clusterIP: None
  ports:
    - { name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c }
