# Each pod fetches its model when it starts. The images have no Paddle converter, so fetch ONNX.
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
            initContainers:
              - name: fetch
                image: segserve:0.2.0
                args:
                  - add
                  - hf:opencv/human_segmentation_pphumanseg/human_segmentation_pphumanseg_2023mar.onnx
                  - --name=people
                  - --size=192x192
                  - --mean=0.5
                  - --std=0.5
                  - --labels=background,person
                  - --store=/model_store
                  - --force
                resources:
                  requests: {cpu: "1", memory: 1Gi}
                  limits: {cpu: "1", memory: 1Gi}
                securityContext:
                  allowPrivilegeEscalation: false
                  readOnlyRootFilesystem: true
                  capabilities: {drop: [ALL]}
                volumeMounts:
                  - {name: models, mountPath: /model_store}
            containers:
              - name: segserve
                env:
                  - {name: SEGSERVE_STORE, value: /model_store}
                volumeMounts:
                  - {name: models, mountPath: /model_store, readOnly: true}
            volumes:
              - {name: models, emptyDir: {}}
