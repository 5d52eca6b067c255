# Two pods with 8 GPUs each, which share only a bucket. It has not run on a cluster.
# Set the bucket and the image, which must have fsdp-launcher[s3]. The secret `bucket` holds
# AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. Then: kubectl apply -f kubernetes.yaml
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
            - s3://your-bucket/data.txt
            - --model=HuggingFaceTB/SmolLM2-135M
            - --profile=hybrid_shard
            - --device=cuda
            - --output_dir=s3://your-bucket/run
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
          envFrom:
            - secretRef: {name: bucket}
          resources:
            requests: {cpu: "32", memory: 384Gi}
            limits: {nvidia.com/gpu: "8", memory: 384Gi}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm  # NCCL needs more than a container's 64 MiB
          emptyDir: {medium: Memory, sizeLimit: 16Gi}
