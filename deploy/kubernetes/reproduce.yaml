# Runs an experiment inside the job's own image. Change the two images, the node and the command.
apiVersion: v1
kind: Pod
metadata:
  name: reproduce
spec:
  restartPolicy: Never
  nodeSelector: { kubernetes.io/hostname: n02 }
  tolerations:
    - { key: nvidia.com/gpu, operator: Exists }
    - { key: fleetctl/quarantine, operator: Exists }
  initContainers:
    - name: copy
      image: fleetctl
      command: [cp, /usr/local/bin/fleetctl, /fleetctl/]
      volumeMounts: [{ name: fleetctl, mountPath: /fleetctl }]
  containers:
    - name: job
      image: your-training-image
      command: [/fleetctl/fleetctl, reproduce, --yes, --, python, train.py]
      env:
        - { name: FLEETCTL_NODE, valueFrom: { fieldRef: { fieldPath: spec.nodeName } } }
        - { name: FLEETCTL_DATA_DIR, value: /fleetctl/data }
        - { name: FLEETCTL_STATE_DIR, value: /fleetctl/state }
      # All of the node's cards: the suspect, and its controls.
      resources: { limits: { nvidia.com/gpu: 8 } }
      volumeMounts:
        - { name: fleetctl, mountPath: /fleetctl }
        - { name: locks, mountPath: /run/lock/fleetctl }
  volumes:
    - { name: fleetctl, emptyDir: {} }
    - { name: locks, hostPath: { path: /run/lock/fleetctl, type: DirectoryOrCreate } }
