apiVersion: apps/v1
kind: Deployment
metadata:
  name: gateway
spec:
  replicas: 2  # they keep no state, so no session needs to stick to one
  selector:
    matchLabels: {app: covey-gateway}
  template:
    metadata:
      labels: {app: covey-gateway}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: gateway
          image: covey
          args: [gateway, --host, 0.0.0.0, --port, "8420"]
          env:
            - name: COVEY_URL
              value: nats://nats-0.nats:4222,nats://nats-1.nats:4222,nats://nats-2.nats:4222
            - {name: COVEY_USER, value: covey}
            - name: COVEY_PASSWORD
              valueFrom:
                secretKeyRef: {name: covey, key: password}
            - name: COVEY_GATEWAY_TOKEN
              valueFrom:
                secretKeyRef: {name: covey, key: gateway-token}
          ports:
            - {name: http, containerPort: 8420}
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            initialDelaySeconds: 30
            timeoutSeconds: 10
          resources:
            requests: {cpu: 250m, memory: 192Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
# Plain HTTP, inside the cluster. Put an ingress with TLS in front of it.
apiVersion: v1
kind: Service
metadata:
  name: gateway
spec:
  selector: {app: covey-gateway}
  ports:
    - {name: http, port: 8420, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: gateway
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: covey-gateway}
