# Two workers in an Indexed Job, and a driver that calls them. Both Jobs complete when the driver shuts down.
#
#     openssl rand -hex 32 | kubectl create secret generic cudarpc --from-file=token=/dev/stdin
#     kubectl apply -f examples/kubernetes.yaml
#     kubectl logs -f job/driver
#
# First name your own image, which needs cudarpc[prometheus] and your code. A real API server accepts this file,
# and its commands and probes work as local processes, but no pod has run.

# Gives each worker a name in DNS, such as workers-0.workers, before it is ready.
apiVersion: v1
kind: Service
metadata:
  name: workers
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: workers
---
apiVersion: batch/v1
kind: Job
metadata:
  name: workers
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  template:
    spec:
      subdomain: workers
      restartPolicy: OnFailure # a restarted worker rejoins under its name
      terminationGracePeriodSeconds: 40 # longer than --drain-timeout
      automountServiceAccountToken: false
      containers:
        - name: worker
          image: registry.example/my-project
          command:
            - cudarpc
            - worker
            - --init-method=tcp://workers-0.workers:29500 # rank 0 hosts the store
            - --rank=$(INDEX)
            - --world-size=3 # with the driver
            - --bind-host=$(POD_IP)
            - --port=8500
            - --data-port=8501
            - --metrics-host=$(POD_IP)
            - --metrics-port=9100
          env:
            - name: INDEX
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
            - name: CUDARPC_TOKEN
              valueFrom:
                secretKeyRef: {name: cudarpc, key: token}
          # For a GPU of its own:
          # resources: {limits: {nvidia.com/gpu: 1}}
          #
          # The worker's ports have TLS, which Kubernetes' gRPC probe lacks.
          startupProbe:
            tcpSocket: {port: 8500}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe: # fails while Python cannot run, so it is patient with a handler that holds the GIL
            httpGet: {port: 9100, path: /metrics}
            periodSeconds: 30
            timeoutSeconds: 5
            failureThreshold: 10
---
apiVersion: batch/v1
kind: Job
metadata:
  name: driver
spec:
  template:
    spec:
      restartPolicy: OnFailure
      automountServiceAccountToken: false
      containers:
        - name: driver
          image: registry.example/my-project
          command:
            - python
            - -c
            - |
              import torch, cudarpc
              options = cudarpc.RpcOptions(init_method="tcp://workers-0.workers:29500")
              cudarpc.init_rpc("main", rank=2, world_size=3, rpc_backend_options=options)
              for name in ("worker0", "worker1"):
                  print(name, cudarpc.rpc_sync(name, torch.add, args=(torch.ones(2), 1)))
              cudarpc.shutdown()
          env:
            - name: CUDARPC_TOKEN
              valueFrom:
                secretKeyRef: {name: cudarpc, key: token}
