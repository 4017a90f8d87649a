apiVersion: v1
kind: Service
metadata:
  name: segserve
spec:
  selector: {app.kubernetes.io/name: segserve}
  ports:
    - {name: http, port: 8080, targetPort: http}
