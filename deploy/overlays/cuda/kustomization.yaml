apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base]
components: [../../components/volume, ../../components/queue-scaling]
images:
  - {name: segserve, newTag: 0.2.0-cuda}
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: segserve}
      spec:
        # A new pod takes the device of an old one, so a rollout needs no spare device.
        strategy:
          rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
        template:
          spec:
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: segserve
                # Not measured. CUDA's own libraries take memory that admission does not count.
                env:
                  - {name: SEGSERVE_MAX_MEMORY_MB, value: "6000"}
                resources:
                  requests: {cpu: "4", memory: 8Gi}
                  limits: {cpu: "4", memory: 8Gi, nvidia.com/gpu: "1"}
