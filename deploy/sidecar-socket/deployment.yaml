apiVersion: apps/v1
kind: Deployment
metadata:
  name: app
spec:
  template:
    spec:
      initContainers:
        - name: stepserve
          env:
            - { name: STEPSERVE_LISTEN, value: "unix:/run/stepserve/grpc.sock" }
            # The application may run as any user. Only containers that mount the volume can reach the socket.
            - { name: STEPSERVE_SOCKET_MODE, value: "666" }
            - { name: STEPSERVE_TARGET, value: "unix:/run/stepserve/grpc.sock" }
          volumeMounts:
            - { name: stepserve-socket, mountPath: /run/stepserve }
      containers:
        - name: app
          env:
            - { name: STEPSERVE_TARGET, value: "unix:/run/stepserve/grpc.sock" }
          volumeMounts:
            - { name: stepserve-socket, mountPath: /run/stepserve }
      volumes:
        - name: stepserve-socket
          emptyDir: { medium: Memory, sizeLimit: 1Mi }
