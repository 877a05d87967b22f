# Build an image that has Driftline with its [vllm] extra, and put the recipe and its tasks on the
# volume. Then: kubectl apply -f cronjob.yaml
apiVersion: batch/v1
kind: CronJob
metadata:
  name: driftline-retrain
spec:
  schedule: "0 2 * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 2   # a new pod resumes the cycle
      podFailurePolicy:
        rules:
          - action: Ignore
            onPodConditions: [{type: DisruptionTarget, status: "True"}]
          - action: FailJob   # bad input and a refused candidate would only repeat
            onExitCodes: {operator: In, values: [2, 3]}
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: retrain
              image: registry.example.com/driftline:latest
              command: [driftline, retrain, nightly.yaml]
              workingDir: /srv/driftline
              env:
                - {name: DRIFTLINE_STORE, value: /srv/driftline/artifacts}
                - {name: HF_HOME, value: /srv/driftline/huggingface}
              envFrom:
                - secretRef: {name: driftline, optional: true}
              resources:
                limits: {nvidia.com/gpu: 1}
              volumeMounts:
                - {name: work, mountPath: /srv/driftline}
                - {name: shared-memory, mountPath: /dev/shm}
          volumes:
            - name: work
              persistentVolumeClaim: {claimName: driftline}
            - name: shared-memory   # vLLM needs more than a container's default
              emptyDir: {medium: Memory}
