# Needs the Ascend device plugin, and the Ascend container runtime to mount the driver.
# For another chip, the resource is huawei.com/Ascend310 or huawei.com/Ascend310P, and the image
# is built on that chip's CANN_IMAGE.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base]
components: [../../components/volume, ../../components/queue-scaling]
images:
  - {name: segserve, newTag: 0.2.0-cann}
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
            securityContext: {runAsUser: 1000, runAsGroup: 1000}
            containers:
              - name: segserve
                # Not measured. The graph compiler takes memory that admission does not count.
                env:
                  - {name: SEGSERVE_MAX_MEMORY_MB, value: "6000"}
                resources:
                  requests: {cpu: "4", memory: 16Gi}
                  limits: {cpu: "4", memory: 16Gi, huawei.com/Ascend910: "1"}
