apiVersion: apps/v1
kind: Deployment
metadata:
  name: carpool-worker
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: carpool
      app.kubernetes.io/component: worker
  template:
    metadata:
      labels: *labels
    spec:
      # grace_s plus 20 s.
      terminationGracePeriodSeconds: 50
      # Or a Service's address would be put in a variable such as CARPOOL_GATEWAY_PORT.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: carpool:0.2.0 # Build the Dockerfile, and push it where the cluster can pull it.
          args: [worker, --config, /etc/carpool/carpool.toml, --host, 0.0.0.0, --port, "8401"]
          ports:
            - {name: http, containerPort: 8401}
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
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 768Mi} # Above worker.memory_mb.
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          # No subPath, or changes would not reach the files.
          volumeMounts:
            - {name: settings, mountPath: /etc/carpool, readOnly: true}
            - {name: callers, mountPath: /run/secrets/callers, readOnly: true}
            - {name: providers, mountPath: /run/secrets/providers, readOnly: true}
            - {name: data, mountPath: /var/lib/carpool}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: settings
          configMap: {name: carpool}
        - name: callers
          secret: {secretName: carpool-callers, defaultMode: 0440}
        - name: providers
          secret: {secretName: carpool-providers, defaultMode: 0440}
        # Only an index, which a new pod rebuilds from Kafka. Above worker.store_mb.
        - name: data
          emptyDir: {sizeLimit: 10Gi}
        - name: tmp
          emptyDir: {}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: carpool-worker
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: carpool
      app.kubernetes.io/component: worker
