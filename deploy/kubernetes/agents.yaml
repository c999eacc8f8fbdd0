apiVersion: apps/v1
kind: Deployment
metadata:
  name: agents
spec:
  replicas: 2  # launchers; each runs every role of the fleet file
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app: covey}
  template:
    metadata:
      labels: {app: covey}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # The fleet file's drain_timeout, 10 s for shut-down hooks, and a margin.
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: agents
          image: covey
          args: [up, /app/fleet.toml]
          env:
            - name: COVEY_URL
              value: nats://nats-0.nats:4222,nats://nats-1.nats:4222,nats://nats-2.nats:4222
            - {name: COVEY_USER, value: covey}
            - name: COVEY_PASSWORD
              valueFrom:
                secretKeyRef: {name: covey, key: password}
          ports:
            - {name: metrics, containerPort: 9464}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 10
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          # The launcher restarts its own agents, and a restart would not mend the bus.
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 10
          resources:
            requests: {cpu: 500m, memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: scratch, mountPath: /tmp}
      volumes:
        - name: scratch
          emptyDir: {}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: agents
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: covey}
