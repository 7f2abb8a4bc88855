# Checks a job's own cards before it starts. Change the two images, the command and the number of GPUs.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  # A confirmed fault fails the pod, and the job makes another.
  backoffLimit: 3
  template:
    spec:
      # With OnFailure, the check would be run again on the same cards.
      restartPolicy: Never
      tolerations: [{ key: nvidia.com/gpu, operator: Exists }]
      initContainers:
        - name: check-gpus
          image: fleetctl
          args: [burn-in, --before-job]
          env: [{ name: FLEETCTL_NODE, valueFrom: { fieldRef: { fieldPath: spec.nodeName } } }]
          # As many as the job has: the kubelet then hands the same cards on to it.
          resources: { limits: { nvidia.com/gpu: 8 } }
          # `kubectl describe pod` then shows the fault.
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext: { allowPrivilegeEscalation: false, capabilities: { drop: [ALL] } }
          volumeMounts: [{ name: locks, mountPath: /run/lock/fleetctl }]
      containers:
        - name: job
          image: your-training-image
          command: [python, train.py]
          resources: { limits: { nvidia.com/gpu: 8 } }
      volumes:
        # Through this folder, the check tells the node's agent of a fault. Where there is no agent, or pods may
        # have no hostPath, remove it and its mount.
        - { name: locks, hostPath: { path: /run/lock/fleetctl, type: DirectoryOrCreate } }
