# Two pods with 8 GPUs each. Set the image, which must have fsdp-launcher, and the storage class,
# and put the data on the volume. Then: kubectl apply -f kubernetes.yaml
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: train
spec:
  accessModes: [ReadWriteMany]  # every pod writes to the run folder
  storageClassName: shared
  resources:
    requests:
      storage: 500Gi
---
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None  # gives the first pod the name train-0.train
  publishNotReadyAddresses: true
  selector:
    app: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 12  # one failure ends every pod, and the new ones resume
  podReplacementPolicy: Failed  # an evicted pod saves before the next one starts
  podFailurePolicy:
    rules:
      - action: FailJob  # the model is not what was asked for
        onExitCodes: {containerName: train, operator: In, values: [3]}
      - action: Ignore  # it saved and stopped beside an evicted pod
        onExitCodes: {containerName: train, operator: In, values: [143]}
      - action: Ignore
        onPodConditions:
          - {type: DisruptionTarget, status: "True"}
  template:
    metadata:
      labels:
        app: train
    spec:
      subdomain: train
      restartPolicy: Never
      shareProcessNamespace: true  # as process 1, the launcher would miss an early SIGTERM
      terminationGracePeriodSeconds: 630  # beyond --grace_period
      containers:
        - name: train
          image: your-image:latest
          command: [launcher, train]
          args:
            - /shared/data.txt
            - --model=HuggingFaceTB/SmolLM2-135M
            - --profile=hybrid_shard
            - --device=cuda
            - --output_dir=/shared/run
            - --cache_dir=/shared/tokens
            - --resume
            - --num_machines=2
            - --num_processes=16
            - --machine_rank=$(INDEX)
            - --main_process_ip=train-0.train
            - --join_timeout=900  # a pod may have to pull the image
          env:
            - name: INDEX
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - {name: HF_HOME, value: /shared/huggingface}
          resources:
            requests: {cpu: "32", memory: 384Gi}
            limits: {nvidia.com/gpu: "8", memory: 384Gi}
          volumeMounts:
            - {name: shared, mountPath: /shared}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shared
          persistentVolumeClaim: {claimName: train}
        - name: shm  # NCCL needs more than a container's 64 MiB
          emptyDir: {medium: Memory, sizeLimit: 16Gi}
