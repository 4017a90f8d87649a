# A busy device leaves the CPU idle, so these pods scale on their queue. The cluster needs a
# custom metrics API that offers segserve_queue_depth, such as prometheus-adapter with its default rules.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - patch: |
      apiVersion: autoscaling/v2
      kind: HorizontalPodAutoscaler
      metadata: {name: segserve}
      spec:
        metrics:
          - type: Pods
            pods:
              metric: {name: segserve_queue_depth}
              target: {type: AverageValue, averageValue: "4"}
