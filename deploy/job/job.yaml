# Segments every image under input/ of the claim segserve-data, into its output/.
apiVersion: batch/v1
kind: Job
metadata:
  name: segserve-segment
spec:
  completionMode: Indexed
  completions: 8 # The number of shards.
  parallelism: 8
  # A bad file fails its shard after the other files are written, and the other shards go on.
  backoffLimitPerIndex: 3
  podFailurePolicy:
    rules:
      # An evicted pod resumes where it stopped, so that uses none of its tries.
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
  template:
    metadata:
      # With the server's name, its Service and its disruption budget would select these pods.
      labels: {app.kubernetes.io/name: segserve-segment}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch # Otherwise each pod would visit every file as it starts.
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: segserve
          image: segserve:0.2.0
          args:
            - segment
            - /data/input
            - -o
            - /data/output
            - --model
            - road
            - --skip-existing
            - --shard
            - $(JOB_COMPLETION_INDEX)/8
          env:
            - {name: SEGSERVE_STORE, value: /model_store}
            - {name: SEGSERVE_LOG_FORMAT, value: json}
          resources:
            requests: {cpu: "2", memory: 2Gi}
            limits: {cpu: "2", memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: models, mountPath: /model_store, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: segserve-data}
        - name: models
          persistentVolumeClaim: {claimName: segserve-models, readOnly: true}
        - {name: tmp, emptyDir: {}}
