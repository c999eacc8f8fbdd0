# `kubectl apply -k deploy`, once the secret named covey exists. See docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - kubernetes/nats.yaml
  - kubernetes/agents.yaml
  - kubernetes/gateway.yaml
configMapGenerator:
  - name: nats
    files: [nats/nats.conf]
images:
  - name: covey
    newName: covey  # your registry's name for the image
    newTag: 0.2.0
