# Models from a claim of yours, named segserve-models, that every replica can read.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: segserve}
      spec:
        template:
          spec:
            containers:
              - name: segserve
                env:
                  - {name: SEGSERVE_STORE, value: /model_store}
                volumeMounts:
                  - {name: models, mountPath: /model_store, readOnly: true}
            volumes:
              - name: models
                persistentVolumeClaim: {claimName: segserve-models, readOnly: true}
