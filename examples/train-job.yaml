# Trains as a Kubernetes Indexed Job, with one instance in each pod.
#
#   kubectl create secret generic poprun-train --from-literal=secret="$(openssl rand -hex 32)"
#   kubectl apply -f examples/train-job.yaml
#
# You supply an image that has poprun-rs on its PATH, and a ReadWriteMany claim named "runs".

# Gives pod 0 the name poprun-train-0.poprun-train, at which the others look for it.
apiVersion: v1
kind: Service
metadata:
  name: poprun-train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: poprun-train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: poprun-train
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  # One failure ends all four pods, so this allows three.
  backoffLimit: 12
  template:
    spec:
      subdomain: poprun-train
      restartPolicy: Never
      containers:
        - name: train
          image: your-registry/poprun-rs
          command: [poprun-rs]
          args: [--num-replicas, "8", train, --output, /runs/digits, --resume]
          env:
            # The same as completions.
            - name: POPDIST_NUM_INSTANCES
              value: "4"
            - name: POPDIST_SECRET
              valueFrom:
                secretKeyRef: { name: poprun-train, key: secret }
          resources:
            limits: { cpu: "2", memory: 1Gi }
          volumeMounts:
            - { name: runs, mountPath: /runs }
      volumes:
        - name: runs
          persistentVolumeClaim: { claimName: runs }
