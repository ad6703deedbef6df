# For a training operator that runs with --gang-scheduler-name=volcano, and so makes the PodGroup.
# gpuslice needs scheduler.takeFrom={volcano} to take these pods.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata: {name: finetune}
spec:
  runPolicy:
    cleanPodPolicy: Running
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      restartPolicy: OnFailure
      template:
        spec:
          schedulerName: volcano
          containers:
            - name: pytorch
              image: registry.example.com/trainer:1
              resources:
                limits: {nvidia.com/gpu: 1}
    Worker:
      replicas: 2
      restartPolicy: OnFailure
      template:
        spec:
          schedulerName: volcano
          containers:
            - name: pytorch
              image: registry.example.com/trainer:1
              resources:
                limits: {nvidia.com/gpu: 1}
