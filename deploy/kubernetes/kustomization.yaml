# First:
#   kubectl create secret generic denoised \
#     --from-literal=DENOISED_STORE=redis://:PASSWORD@HOST:6379 \
#     --from-literal=DENOISED_TENANTS__APP__KEYS=$(openssl rand -hex 24) \
#     --from-literal=DENOISED_TENANTS__OPS__KEYS=$(openssl rand -hex 24) \
#     --from-literal=DENOISED_TENANTS__OPS__ADMIN=true
# Then: kubectl apply -k deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - service.yaml
  - scaling.yaml
configMapGenerator:
  - name: denoised
    files: [denoised.toml]
images:
  - name: denoised
    newName: denoised # where you pushed the image from deploy/Dockerfile
    newTag: 0.1.0
