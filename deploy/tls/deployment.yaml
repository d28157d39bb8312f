apiVersion: apps/v1
kind: Deployment
metadata:
  name: stepserve
spec:
  template:
    spec:
      containers:
        - name: stepserve
          # The probes stay as they are: health checks need no certificate.
          env:
            - { name: STEPSERVE_TLS_CERT, value: /tls/tls.crt }
            - { name: STEPSERVE_TLS_KEY, value: /tls/tls.key }
            - { name: STEPSERVE_TLS_CLIENT_CA, value: /tls/ca.crt }
          volumeMounts:
            # No subPath, which would hide renewals.
            - { name: tls, mountPath: /tls, readOnly: true }
      volumes:
        - name: tls
          secret: { secretName: stepserve-tls }
