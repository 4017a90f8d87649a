apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [job.yaml]
replacements:
  # With fewer completions than shards, files would be left out and the Job would still succeed.
  - source: {kind: Job, fieldPath: spec.completions}
    targets:
      - select: {kind: Job}
        fieldPaths: ["spec.template.spec.containers.0.args.[=JOB_COMPLETION_INDEX]"]
        options: {delimiter: /, index: 1}
