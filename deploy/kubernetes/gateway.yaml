apiVersion: apps/v1
kind: Deployment
metadata:
  name: carpool-gateway
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: carpool
      app.kubernetes.io/component: gateway
  template:
    metadata:
      labels: *labels
    spec:
      # grace_s plus 20 s, and the wait before SIGTERM.
      terminationGracePeriodSeconds: 55
      # Or a Service's address would be put in a variable such as CARPOOL_GATEWAY_PORT.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: gateway
          image: carpool:0.2.0 # Build the Dockerfile, and push it where the cluster can pull it.
          args: [gateway, --config, /etc/carpool/carpool.toml, --host, 0.0.0.0, --port, "8400"]
          ports:
            - {name: http, containerPort: 8400}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          # Not /readyz: a part that has lost Kafka recovers by itself.
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          # SIGTERM closes the port at once, so the Service must first stop sending to it.
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 768Mi} # Above gateway.memory_mb.
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          # No subPath, or changes would not reach the files.
          volumeMounts:
            - {name: settings, mountPath: /etc/carpool, readOnly: true}
            - {name: callers, mountPath: /run/secrets/callers, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: settings
          configMap: {name: carpool}
        - name: callers
          secret: {secretName: carpool-callers, defaultMode: 0440}
        - name: tmp
          emptyDir: {}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: carpool-gateway
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: carpool
      app.kubernetes.io/component: gateway
---
apiVersion: v1
kind: Service
metadata:
  name: carpool
spec:
  selector:
    app.kubernetes.io/name: carpool
    app.kubernetes.io/component: gateway
  ports:
    - {name: http, port: 8400, targetPort: http}
